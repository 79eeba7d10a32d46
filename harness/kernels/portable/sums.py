"""Sums and matrix products whose order cannot matter.

Their terms are first rounded onto a grid so coarse that float64 holds every partial sum. Any BLAS
then gives the exact result, with or without fused multiply-add, and that is rounded once.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_SIGNIFICAND = 53
_MOST_BITS, _MOST_SUM_BITS = 24, 50
_DEPTH = 8192
"""A deeper product is cut into parts with grids of their own, so that 20 bits always remain."""
_BLOCK_ELEMENTS = 1 << 18
"""Of a weight at a time, so that it stays in a CPU's cache while it is rounded."""
_EXPONENT = 0x7FF << 52


def product_bits(depth: int) -> int:
    return min(_MOST_BITS, (_SIGNIFICAND - (min(depth, _DEPTH) - 1).bit_length()) // 2)


def leading_power(x: Tensor, axes: int | list[int]) -> Tensor:
    """The greatest power of two that the largest magnitude along the axes reaches, in float64."""
    top = torch.maximum(x.amax(axes, keepdim=True), -x.amin(axes, keepdim=True)).double()
    return (top.view(torch.int64) & _EXPONENT).view(torch.float64)


def on_grid(x: Tensor, axes: int | list[int], bits: int) -> Tensor:
    """In float64: the nearest multiples of 2⁻ᵇⁱᵗˢ of twice the leading power, with ties to even."""
    # Beside a number this large, float64 has no finer steps than the grid's.
    # It is kept finite, so that an infinite term stays one.
    large = leading_power(x, axes).clamp_(max=2.0**900).mul_(1.5 * (1 << _SIGNIFICAND - bits))
    return x.to(torch.float64, copy=True).add_(large).sub_(large)


def product(a: Tensor, b: Tensor) -> Tensor:
    """Each row of `a` and each column of `b` has its own grid."""
    if not (a.numel() and b.numel()):
        return a @ b
    bits, out = product_bits(a.shape[-1]), a.new_empty(*a.shape[:-1], b.shape[-1])
    lefts = [on_grid(part, -1, bits) for part in a.split(_DEPTH, -1)]
    is_weight = b.ndim == 2 and not b.is_cuda
    width = max(64, _BLOCK_ELEMENTS // lefts[0].shape[-1]) if is_weight else b.shape[-1]
    for columns, target in zip(b.split(width, -1), out.split(width, -1), strict=True):
        parts = zip(lefts, columns.split(_DEPTH, -2), strict=True)
        first, *others = (left @ on_grid(right, -2, bits) for left, right in parts)
        target.copy_(sum(others, first))
    return _unsigned_zeros(out)


def total(x: Tensor, axes: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    axes = list(axes or range(x.ndim))
    if not (x.ndim and x.numel()):
        return x.sum(axes, keepdim)
    terms = on_grid(x, axes, _sum_bits(math.prod(x.shape[axis] for axis in axes)))
    return _unsigned_zeros(terms.sum(axes, keepdim).to(x.dtype))


def add_at(target: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    """As `index_add`, where several terms may meet in one place."""
    terms = on_grid(source, axis, _sum_bits(len(index)))
    sums = terms.new_zeros(target.shape).index_add_(axis, index, terms)
    return target + sums.to(target.dtype)


def running_total(x: Tensor, axis: int) -> Tensor:
    """By doubling strides, in one order. On a grid, a later term would move an earlier sum."""
    sums, length = x.to(torch.float64, copy=True), x.shape[axis] if x.ndim else 1
    for stride in (1 << power for power in range(max(length - 1, 0).bit_length())):
        earlier = sums.narrow(axis, 0, length - stride).clone()
        sums.narrow(axis, stride, length - stride).add_(earlier)
    return sums.to(x.dtype)


def substitute(matrix: Tensor, right: Tensor, *, upper: bool) -> Tensor:
    """Solves a triangular system with ones on its diagonal, one unknown after another."""
    batch, size = torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), matrix.shape[-1]
    x = right.expand(*batch, -1, -1).clone(memory_format=torch.contiguous_format)
    for known in range(size - 1, 0, -1) if upper else range(size - 1):
        rest = slice(known) if upper else slice(known + 1, size)
        x[..., rest, :].sub_(matrix[..., rest, known, None] * x[..., known, None, :])
    return x


def _sum_bits(count: int) -> int:
    return min(_MOST_SUM_BITS, _SIGNIFICAND - (count - 1).bit_length())


def _unsigned_zeros(x: Tensor) -> Tensor:
    """Whether terms that are all -0 add up to it depends on where the sum starts."""
    return x.add_(0.0)
