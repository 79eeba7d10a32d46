"""The `portable` back end of the LoRA layer. Its products share their rounded operands.

What has the rank as one axis is held with that axis first, as a CPU is slow along a short last one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels.ops.pointwise import require_frozen
from harness.kernels.portable.mode import NotPortable, as_one_operator
from harness.kernels.portable.sums import operand, product, wide_product


def adapted_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float,
    bias: Tensor | None = None,
    dropped: Tensor | None = None,
) -> Tensor:
    """`x·Wᵀ + scale·(x·Aᵀ)·Bᵀ + bias`, added in float64. The delta reads `dropped`, if given."""
    require_frozen("lora", weight, bias)
    if torch.float64 in (x.dtype, weight.dtype, a.dtype, b.dtype):
        raise NotPortable("runtime.portable has no LoRA layer in float64")
    return _AdaptedLinear.apply(x, dropped, a, b, weight, bias, scale)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, *layer: Any) -> Tensor:
        a, b, weight, _, ctx.scale = layer
        y, low = _forward(x, dropped, *layer)
        ctx.save_for_backward(x if dropped is None else dropped, low, a, b, weight)
        ctx.has_dropout = dropped is not None
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        is_needed = any(ctx.needs_input_grad[:2])
        found = _backward(dy, ctx.saved_tensors, ctx.scale, is_needed, ctx.has_dropout)
        return *found, None, None, None


@as_one_operator
def _forward(
    x: Tensor, dropped: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Any, scale: float
) -> tuple[Tensor, Tensor]:
    rows = operand(x.flatten(0, -2), -1)
    low = product(a, (rows if dropped is None else dropped.flatten(0, -2)).T).mul_(scale)
    base = wide_product(rows, weight.T)
    y = x.new_empty(*x.shape[:-1], len(b), dtype=torch.float32)
    product(low.T, b.T.contiguous(), base if bias is None else base.add_(bias), y.view(base.shape))
    return y.to(x.dtype), low


@as_one_operator
def _backward(
    dy: Tensor, saved: Sequence[Tensor], scale: float, is_needed: bool, has_dropout: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, `dropped`, `a` and `b`. The first two only if `is_needed`."""
    source, low, a, b, weight = saved
    rows = operand(dy := dy.flatten(0, -2), -1)
    dlow = product(b.T.contiguous(), rows.T).mul_(scale)
    dx = ddropped = None
    if is_needed and has_dropout:
        dx, ddropped = product(rows, weight), product(dlow.T, a)
    elif is_needed:
        dx = product(dlow.T, a, plus=wide_product(rows, weight))
    dinputs = (x if x is None else x.view(source.shape).to(source.dtype) for x in (dx, ddropped))
    return *dinputs, product(dlow, source.flatten(0, -2)), product(low, dy).T
