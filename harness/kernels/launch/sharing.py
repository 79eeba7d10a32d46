"""Compile each Triton kernel once among several processes, and many kernels at a time."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from harness.identity.files import usable_cores
from harness.kernels.launch.compiling import MOST_THREADS, load_kernel, ordering_kernels

_in_background = ContextVar("in_background", default=False)


@functools.cache
def share_compiles() -> None:
    """From now on, this process waits for a kernel that another is compiling, and reads the result.

    Call it before the first launch: each kernel keeps the compile function that it first found.
    """
    import triton.compiler
    from triton.backends.nvidia import driver
    from triton.runtime.cache import triton_key

    triton_key()  # seconds of hashing, which threads that began together would each repeat
    compile_kernel, threads = triton.compiler.compile, min(usable_cores(), MOST_THREADS)
    pool, ordered, device = ThreadPoolExecutor(threads), set(), torch.cuda.current_device()

    def build(key: str, work: Callable[[], Any], *, wait: bool) -> Any:
        with _lock(key).acquire(blocking=wait):
            kernel = work()
            load_kernel(kernel, device)
            return kernel

    def shared(source: Any, **settings: Any) -> Any:
        key = f"{source.hash()} {settings['target']} {sorted(settings['options'].items())}"
        work = functools.partial(compile_kernel, source, **settings)
        if not _in_background.get():
            return build(key, work, wait=True)
        if key not in ordered:
            ordered.add(key)
            # What does not compile fails again, and is reported, when it is really launched.
            pool.submit(build, key, work, wait=False)
        return None

    def compile_launcher(src: str, **settings: Any) -> Any:
        with _lock(src):
            return compile_module(src=src, **settings)

    compile_module = driver.compile_module_from_src
    triton.compiler.compile, driver.compile_module_from_src = shared, compile_launcher


@contextmanager
def compiling_in_background() -> Iterator[None]:
    """As `ordering_kernels`. It waits for none of them."""
    share_compiles()
    before = _in_background.set(True)
    try:
        with ordering_kernels():
            yield
    finally:
        _in_background.reset(before)


def _lock(key: str) -> FileLock:
    from triton import knobs

    return FileLock(Path(knobs.cache.dir, "locks", hashlib.sha256(key.encode()).hexdigest()))
