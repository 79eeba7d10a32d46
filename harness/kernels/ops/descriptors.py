"""For kernels that read through tensor descriptors, which Hopper's copy engine serves."""

import contextvars
import functools
from typing import Any

import torch

_HOPPER = 9


@functools.cache
def is_hopper(device: torch.device | str) -> bool:
    on_gpu = torch.device(device).type == "cuda" and torch.cuda.is_available()
    return on_gpu and torch.cuda.get_device_properties(device).major == _HOPPER


def launch_with_scratch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any
) -> None:
    """Descriptors need memory. Triton's allocator is a context variable, so a caller's stays."""
    import triton

    def launch() -> None:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        kernel[grid](*arguments, **options)

    contextvars.copy_context().run(launch)
