"""Compile the Triton kernels of some work side by side, and not each as it is first launched."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch

from harness.identity.files import usable_cores
from harness.kernels.patching import replaced

MOST_THREADS = 16


@contextmanager
def ordering_kernels() -> Iterator[dict[int, Any]]:
    """Inside, a launch only orders its kernel, so every result is garbage. Gives those ordered."""
    from triton.runtime.jit import JITFunction

    launch, ordered = JITFunction.run, dict[int, Any]()

    def order(function: Any, *args: Any, **kwargs: Any) -> None:
        kernel = launch(function, *args, **kwargs | {"warmup": True})
        ordered[id(kernel)] = kernel

    # How an order is compiled is a setting of one thread, so the backward has to stay on it.
    with replaced(JITFunction, run=order), torch.autograd.set_multithreading_enabled(False):
        yield ordered


@contextmanager
def compiling_only() -> Iterator[None]:
    """As `ordering_kernels`. On leaving, all are compiled and loaded.

    Enter it before `pinned_launches`, whose counts then mean nothing.
    """
    from triton import AsyncCompileMode

    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as pool:
        # What does not compile fails again, and is reported, when it is really launched.
        with AsyncCompileMode(pool, ignore_errors=True), ordering_kernels() as ordered:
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
