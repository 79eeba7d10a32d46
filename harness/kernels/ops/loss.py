"""A frozen output layer with its cross-entropy.

The gradient is taken in the forward, so the logits are neither held nor made again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy

from harness.kernels import ops
from harness.kernels.ops import lora
from harness.kernels.ops.pointwise import require_frozen

_MOST_COLUMNS = 8192


def output_loss(layer: Any, hidden: Tensor, labels: Tensor, count: int) -> Tensor:
    """The rows' losses, summed and divided by `count`.

    Where the fused layer is bound, `fused_output_loss` takes this function's place.
    """
    return loss_of_logits(partial(lora.project_logits, layer), hidden, labels, count)


def loss_of_logits(
    logits_of: Callable[[Tensor], Tensor], hidden: Tensor, labels: Tensor, count: int
) -> Tensor:
    """As `output_loss`, with any function from the hidden states to FP32 logits."""

    def with_gradient(x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits = logits_of(x.requires_grad_())
            loss = cross_entropy(logits, labels, reduction="none").sum() / count
        return loss.detach(), torch.autograd.grad(loss, x)[0]

    return _EarlyGradient.apply(hidden, with_gradient)


def fused_output_loss(layer: Any, hidden: Tensor, labels: Tensor, count: int) -> Tensor:
    lora.require_bf16(hidden, layer.weight)
    return linear_cross_entropy(hidden, layer.weight, labels, count, layer.bias)


def linear_cross_entropy(
    x: Tensor, weight: Tensor, labels: Tensor, count: int, bias: Tensor | None = None
) -> Tensor:
    """On the FP32 logits that are scored. Their gradient is written once, in the weight's type."""
    require_frozen("lora", weight, bias)

    def with_gradient(x: Tensor) -> tuple[Tensor, Tensor]:
        logits = lora.wide_linear(x, weight, bias)
        losses, dlogits = logits.new_empty(len(x)), weight.new_empty(logits.shape)
        # A small vocabulary is cut into blocks too, so that every gate runs the loop.
        columns = min(_MOST_COLUMNS, 1 << (len(weight) // 8).bit_length())
        ops.loss_triton.cross_entropy[len(x),](
            *(logits, labels.contiguous(), losses, dlogits, 1 / count, len(weight), columns),
            num_warps=16,
        )
        return losses.sum() / count, dlogits @ weight

    return _EarlyGradient.apply(x, with_gradient)


class _EarlyGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, with_gradient: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Tensor:
        loss, dx = with_gradient(x.detach())
        ctx.save_for_backward(dx)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * dloss, None
