"""Sums and matrix products whose order cannot matter.

Their terms are first rounded onto a grid so coarse that float64 holds every partial sum. Any BLAS
then gives the exact result, with or without fused multiply-add, and that is rounded once.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from harness.kernels.portable import fused

_SIGNIFICAND = 53
_MOST_BITS, _MOST_SUM_BITS = 24, 50
_DEPTH = 8192
"""A deeper product is cut into parts with grids of their own, so that 20 bits always remain."""
_EXPONENT = 0x7FF << 52
_FP32_EXPONENT, _LEAST_SCALE = 0xFF << 23, 1 / (1 << 60)

# These change the time, and no bit.
_BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 26}
"""The most of a weight that is held in float64 at a time."""
_THIN = 128
"""A product with a side this short waits on memory, and so is best fused with its rounding."""
_LONGEST_FUSED_SUM = 1 << 18


def product_bits(depth: int) -> int:
    return min(_MOST_BITS, (_SIGNIFICAND - (min(depth, _DEPTH) - 1).bit_length()) // 2)


def on_grid(x: Tensor, axes: int | list[int], bits: int) -> Tensor:
    """In float64: the nearest multiples of 2⁻ᵇⁱᵗˢ of twice the leading power, with ties to even."""
    top = x.abs().amax(axes, keepdim=True).double()
    leading_power = top.view(torch.int64).bitwise_and_(_EXPONENT).view(torch.float64)
    # Beside a number this large, float64 has no finer steps than the grid's.
    # It is kept finite, so that an infinite term stays one.
    large = leading_power.clamp_(max=2.0**900).mul_(1.5 * (1 << _SIGNIFICAND - bits))
    return x.to(torch.float64, copy=True).add_(large).sub_(large)


def operand(x: Tensor, axis: int) -> Tensor:
    """Rounded for a product over this axis, -1 or -2. A tensor in float64 has been already."""
    if x.dtype == torch.float64 or not x.numel():
        return x.double()
    if x.shape[axis] > _DEPTH:
        return torch.cat([operand(part, axis) for part in x.split(_DEPTH, axis)], axis)
    bits = product_bits(x.shape[axis])
    if fused.takes(x):
        return fused.on_grid(x, bits) if axis == -1 else fused.on_grid(x.mT, bits).mT
    return on_grid(x, axis, bits)


def product(a: Tensor, b: Tensor, plus: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + plus` in FP32. Each row of `a` and each column of `b` has its own grid.

    The addition is in the type of `plus`. It and `out` are contiguous, and may be one tensor.
    """
    *shape, depth = a.shape
    if out is None:
        out = a.new_empty(*shape, b.shape[-1], dtype=torch.float32)
    is_thin = min(shape[-1], depth, b.shape[-1]) <= _THIN and 0 < depth <= _DEPTH
    fits = b.shape[:-1] == (*shape[:-1], depth)  # the kernel would not notice
    if is_thin and fits and fused.takes(out):
        return fused.product(a, b, plus, out, product_bits(depth))
    sums = wide_product(a, b)
    if plus is not None and plus.dtype == out.dtype:
        return _unsigned_zeros(torch.add(sums.float(), plus, out=out))
    return _unsigned_zeros(out.copy_(sums if plus is None else sums.add_(plus)))


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """The same, before it is rounded."""
    a, most = operand(a, -1), _BLOCK_ELEMENTS[b.device.type]
    if b.ndim > 2 or b.numel() <= most:
        return _exact_product(a, operand(b, -2))
    blocks = b.split(max(256, most // len(b)), -1)
    return torch.cat([_exact_product(a, operand(block, -2)) for block in blocks], -1)


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] <= _DEPTH:
        return a @ b
    parts = map(torch.matmul, a.split(_DEPTH, -1), b.split(_DEPTH, -2))
    return functools.reduce(Tensor.add_, parts)


def causal_product(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values` over tokens, where one with no weight moves no bit.

    A column's grid would follow its largest value, even a later token's. So each token's scale goes
    into its weights, and its values become whole numbers, which any column's grid then holds.
    """
    top = values.abs().amax(-1, keepdim=True).clamp_(min=_LEAST_SCALE)
    step = top.view(torch.int32).bitwise_and_(_FP32_EXPONENT).view(torch.float32)
    step.mul_(4 / (1 << product_bits(values.shape[-2])))
    whole = (values / step).round_()
    # Passed in float64, they are not rounded again. On a GPU that copy would cost more.
    return product(weights * step.mT, whole if fused.takes(whole) else whole.double())


def total(x: Tensor, axes: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    axes = list(axes or range(x.ndim))
    if not (x.ndim and x.numel()):
        return x.sum(axes, keepdim)
    count = math.prod(x.shape[axis] for axis in axes)
    is_short = len(axes) == 1 and count <= _LONGEST_FUSED_SUM
    if is_short and fused.takes(x) and x.dtype == torch.float32:
        before, after = x.shape[: axes[0]], x.shape[axes[0] :][1:]
        inner = after.numel()
        terms = x.reshape(-1, count, inner).mT if inner > 1 else x.reshape(1, -1, count)
        return fused.total(terms, _sum_bits(count)).view((*before, *[1] * keepdim, *after))
    return _unsigned_zeros(on_grid(x, axes, _sum_bits(count)).sum(axes, keepdim).to(x.dtype))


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


def inverse(lower: Tensor) -> Tensor:
    """Of the identity plus each of these strictly lower triangles, one row after another."""
    if fused.takes(lower):
        return fused.inverse(lower)
    count, size, _ = lower.shape
    # With the matrices along the last axis, each operation runs over whole vectors.
    lower = lower.permute(1, 2, 0).contiguous()
    x = torch.eye(size, device=lower.device)[..., None].repeat(1, 1, count)
    for rest in range(1, size):
        x[rest:, :rest].sub_(lower[rest:, rest - 1 : rest] * x[rest - 1, :rest])
    return x.permute(2, 0, 1).contiguous()


def _sum_bits(count: int) -> int:
    return min(_MOST_SUM_BITS, _SIGNIFICAND - (count - 1).bit_length())


def _unsigned_zeros(x: Tensor) -> Tensor:
    """Whether terms that are all -0 add up to it depends on where the sum starts."""
    return x.add_(0.0)
