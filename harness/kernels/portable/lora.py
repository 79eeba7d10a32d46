"""The `portable` back end of the LoRA layer. Its products share their rounded operands."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels.ops.pointwise import require_frozen
from harness.kernels.portable.mode import as_one_operator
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
    return _AdaptedLinear.apply(x, dropped, a, b, weight, bias, scale)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropped: Tensor | None, *layer: Any) -> Tensor:
        a, b, weight, _, ctx.scale = layer
        y, low = _forward(x, dropped, *layer)
        ctx.save_for_backward(x if dropped is None else dropped, low, a, b, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        found = _backward(dy, *ctx.saved_tensors, ctx.scale, ctx.needs_input_grad[:2])
        return *found, None, None, None


@as_one_operator
def _forward(
    x: Tensor, dropped: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Any, scale: float
) -> tuple[Tensor, Tensor]:
    rows = operand(x.flatten(0, -2), -1)
    low = product(rows if dropped is None else dropped.flatten(0, -2), a.T).mul_(scale)
    base = wide_product(rows, weight.T)
    y = x.new_empty(*x.shape[:-1], len(b), dtype=torch.float32)
    product(low, b.T, plus=base if bias is None else base.add_(bias), out=y.view(base.shape))
    return y.to(x.dtype), low


@as_one_operator
def _backward(
    dy: Tensor,
    source: Tensor,
    low: Tensor,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    scale: float,
    needed: tuple[bool, bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of `x`, `dropped`, `a` and `b`. `needed` is for the first two."""
    rows = operand(dy := dy.flatten(0, -2), -1)
    dlow = product(rows, b).mul_(scale)
    dx = ddropped = None
    if needed[1]:
        dx, ddropped = product(rows, weight), product(dlow, a)
    elif needed[0]:
        dx = product(dlow, a, plus=wide_product(rows, weight))
    dinputs = (x if x is None else x.view(source.shape).to(source.dtype) for x in (dx, ddropped))
    return *dinputs, product(dlow.T, source.flatten(0, -2)), product(low.T, dy).T
