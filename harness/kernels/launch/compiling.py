"""Compile the Triton kernels of some work side by side, and not each as it is first launched."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch

from harness.kernels.patching import replaced

MOST_THREADS = 16


@contextmanager
def compiling_only() -> Iterator[None]:
    """Inside, a launch only orders its kernel, so every result is garbage. On leaving, all are
    compiled and loaded. Enter it before `pinned_launches`, whose counts then mean nothing."""
    from triton import AsyncCompileMode
    from triton.runtime.jit import JITFunction

    launch, ordered = JITFunction.run, {}

    def order(function: Any, *args: Any, **kwargs: Any) -> None:
        kernel = launch(function, *args, **kwargs | {"warmup": True})
        ordered[id(kernel)] = kernel

    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
        with (
            # What does not compile fails again, and is reported, when it is really launched.
            AsyncCompileMode(pool, ignore_errors=True),
            replaced(JITFunction, run=order),
            # That mode belongs to one thread, so the backward has to stay on it.
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield
        device = torch.cuda.current_device()
        list(pool.map(lambda kernel: load_kernel(kernel, device), ordered.values()))


def load_kernel(kernel: Any, device: int) -> None:
    """Triton builds each kernel's launcher with the C compiler, the first time it is asked for."""
    from triton.runtime.errors import OutOfResources

    if hasattr(kernel, "result"):
        kernel = kernel.result(ignore_errors=True)
    if kernel is not None:
        torch.cuda.set_device(device)
        with suppress(OutOfResources):
            _ = kernel.run
