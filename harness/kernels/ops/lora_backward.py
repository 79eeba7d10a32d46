"""The backward of adapted linear layers that read one input.

It is that of mixed-precision training: products of BF16 operands, summed in FP32 in a fixed order.
The factors' gradients stay in FP32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels import ops
from harness.kernels.ops.pointwise import as_rows

_RANK_BLOCK, _SPAN, _ROWS, _COLUMNS = 16, 1024, 64, 256


class AdaptedLinears(torch.autograd.Function):
    """It passes on outputs that the caller computes. The deltas read `dropped`, or else `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        outputs: tuple[Tensor, ...],
        weights: tuple[Tensor, ...],
        scale: float,
        *factors: Tensor,
    ) -> tuple[Tensor, ...]:
        """`factors` has each layer's `A`, and then each one's `B`."""
        ctx.save_for_backward(x if dropped is None else dropped, *factors)
        ctx.weights, ctx.scale, ctx.has_dropout = weights, scale, dropped is not None
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        source, *factors = ctx.saved_tensors
        rows, dys, count = as_rows(source), tuple(map(as_rows, dys)), len(dys)
        a, ranks = _joined(factors[:count], 0, rows), [len(a) for a in factors[:count]]
        lows = _scaled_product(rows, a.T, ctx.scale).split(ranks, 1)
        layers = zip(dys, factors[count:], lows, strict=True)
        dlows, db = zip(*(_through_b(*layer, ctx.scale) for layer in layers), strict=True)
        dlow = _joined(dlows, 1, rows)
        da = _wide_product(dlow.T, rows).split(ranks)
        dx = dlow @ a if any(ctx.needs_input_grad[:2]) else None
        dx, ddropped = (None, dx) if ctx.has_dropout else (dx, None)
        for dy, weight in zip(dys, ctx.weights, strict=True) if ctx.needs_input_grad[0] else ():
            dx = dy @ weight if dx is None else dx.addmm_(dy, weight)
        inputs = (each if each is None else each.view(source.shape) for each in (dx, ddropped))
        return *inputs, None, None, None, *da, *db


def _through_b(dy: Tensor, b: Tensor, low: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The gradients of `x·Aᵀ` and of `B`. Reading `dy` is their whole cost, so it is read once."""
    (rows, width), rank = dy.shape, b.shape[1]
    if rank > _RANK_BLOCK:  # the partial sums would outweigh a second reading
        return _scaled_product(dy, b.to(dy.dtype), scale), _wide_product(dy.T, low)
    across, down = -(-width // _COLUMNS), -(-rows // _SPAN)
    dlow, db = b.new_empty(across, rows, rank), b.new_empty(down, width, rank)
    ops.lora_triton.lora_backward[across, down](
        *(dy, b.contiguous(), low, dlow, db, rows, width, dy.stride(0), float(scale)),
        *(rank, low.stride(0), _RANK_BLOCK, _SPAN, _ROWS, _COLUMNS),
        num_stages=2,
    )
    return dlow.sum(0), db.sum(0)


def _joined(parts: Any, axis: int, like: Tensor) -> Tensor:
    return (torch.cat(parts, axis) if len(parts) > 1 else parts[0]).to(like.dtype)


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """In one launch: at a small model's sizes, launching is what takes the time."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return left @ right
    return torch.mm(left, right, out_dtype=torch.float32)
