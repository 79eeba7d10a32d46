"""On a GPU, one Triton kernel stands for each of the hottest chains of PyTorch's operators.

The bits are the same. The `portable` gate holds the two to that, as its children run on the CPU.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from harness.kernels import ops

_TILE = 4096
_LEAST_SIDE = 16
"""The least that `tl.dot` takes."""


def takes(x: Tensor) -> bool:
    return x.is_cuda and x.numel() > 0


def on_grid(x: Tensor, bits: int) -> Tensor:
    """Along the last axis. The result runs through memory the way that `x` does."""
    rows = x.reshape(-1, *x.shape[-2:])
    if _is_by_columns(rows):
        out = x.new_empty(x.mT.shape, dtype=torch.float64).mT
    else:
        out = x.new_empty(x.shape, dtype=torch.float64)
    _grid(rows, out, bits, summed=False)
    return out


def total(x: Tensor, bits: int) -> Tensor:
    """Over the last of three axes."""
    out = x.new_empty(x.shape[:2])
    _grid(x, out, bits, summed=True)
    return out


def product(a: Tensor, b: Tensor, plus: Tensor | None, out: Tensor, bits: int) -> Tensor:
    """Of two matrices or two stacks of them. `plus` and `out` are contiguous."""
    # Triton cannot compile a float64 product of what it loaded in 16 bits.
    a, b = (x if x.itemsize > 2 else x.float() for x in (a, b))
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    height, width, step = _tiling(bool(batch), rows, columns, depth)
    strides = (*a.stride(), *b.stride()) if batch else (0, *a.stride(), 0, *b.stride())
    programs = (batch[0] if batch else 1) * -(-rows // height) * -(-columns // width)
    sizes = rows, columns, depth, bits, *strides, height, width, step
    _launch("product", programs, a, b, plus, out, *sizes, num_stages=1)
    return out


@functools.lru_cache(maxsize=1024)
def _tiling(is_stack: bool, rows: int, columns: int, depth: int) -> tuple[int, ...]:
    """A tile's height, width and depth, as timed on an H200."""
    if not is_stack and min(rows, columns) <= 64 < depth:
        # A low-rank product has few outputs, and only small tiles fill the GPU.
        return _LEAST_SIDE, _LEAST_SIDE, 128
    sides = zip((rows, columns, depth), (32, 64, 32), strict=True)
    return tuple(_fitting(size, _LEAST_SIDE, most) for size, most in sides)


def inverse(lower: Tensor) -> Tensor:
    out, size = lower.new_empty(lower.shape), lower.shape[-1]
    _launch("inverse", len(lower), lower.contiguous(), out, size, _fitting(size, 32, size))
    return out


def window_sums(x: Tensor, taps: Tensor, *, backward: bool) -> Tensor:
    out, (rows, length, channels), height, width = x.new_empty(x.shape), x.shape, 16, 128
    taps = taps.expand(-1, channels).contiguous()
    programs = -(-rows * length // height) * -(-channels // width)
    sizes = rows * length, length, channels, len(taps), backward
    _launch("window", programs, x.contiguous(), taps, out, *sizes, height, width)
    return out


def pointwise(name: str, x: Tensor, dy: Tensor | None = None) -> Tensor:
    out, block = x.new_empty(x.shape), _TILE // 4
    dy = None if dy is None else dy.expand_as(x).contiguous()
    _launch("pointwise", -(-x.numel() // block), x.contiguous(), dy, out, x.numel(), name, block)
    return out


def _grid(x: Tensor, out: Tensor, bits: int, *, summed: bool) -> None:
    batch, rows, depth = x.shape
    step = _fitting(depth, _LEAST_SIDE, _TILE // (8 if _is_by_columns(x) else 2))
    height, strides = _TILE // step, (0, 0) if summed else out.stride()[-2:]
    sizes = rows, depth, bits, *x.stride(), *strides
    _launch("grid", batch * -(-rows // height), x, out, *sizes, summed, height, step)


def _is_by_columns(x: Tensor) -> bool:
    return x.stride(-2) == 1 != x.stride(-1)


def _fitting(size: int, least: int, most: int) -> int:
    """A power of two."""
    return 1 << (max(least, min(size, most)) - 1).bit_length()


def _launch(name: str, programs: int, *arguments: Any, **options: int) -> None:
    kernel = getattr(ops.portable_triton, f"portable_{name}")
    kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)
