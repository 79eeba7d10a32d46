"""The backward of adapted linear layers that read one input.

It is that of mixed-precision training: products of BF16 operands, summed in FP32 in a fixed order.
The factors' gradients stay in FP32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels import ops
from harness.kernels.lazy import dense
from harness.kernels.ops.pointwise import as_rows

RANK_BLOCK = 16
"""The highest rank that our kernels take. Above it, their partial sums would outweigh the gain."""
_SPAN, _ROWS, _COLUMNS = 1024, 64, 256
_GLU_TILING = (512, 16, 64, 4, 4)
"""The rows that a program sums over and takes at a time, its columns, its warps and its stages."""
_NARROW = 64


class AdaptedLinears(torch.autograd.Function):
    """It passes on outputs that the caller computes. The deltas read `dropped`, or else `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        outputs: tuple[Tensor, ...],
        lows: tuple[Tensor, ...],
        weights: tuple[Tensor, ...],
        scale: float,
        *factors: Tensor,
    ) -> tuple[Tensor, ...]:
        """`lows` are each layer's `scale·x·Aᵀ`. `factors` has each one's `A`, and then each `B`."""
        ctx.save_for_backward(x if dropped is None else dropped, *factors)
        # Recomputing would drop them if they were saved. At a low rank they are small, and dear.
        ctx.lows = lows if all(low.shape[1] <= RANK_BLOCK for low in lows) else None
        ctx.weights, ctx.scale, ctx.has_dropout = weights, scale, dropped is not None
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        source, *factors = ctx.saved_tensors
        rows, dys, count = as_rows(source), tuple(map(as_rows, dys)), len(dys)
        a, ranks = _joined(factors[:count], 0, rows), [len(a) for a in factors[:count]]
        lows = ctx.lows or _scaled_product(rows, a.T, ctx.scale).split(ranks, 1)
        layers = zip(dys, factors[count:], lows, strict=True)
        dlows, db = zip(*(_through_b(*layer, ctx.scale) for layer in layers), strict=True)
        dlow = _joined(dlows, 1, rows)
        da = _wide_product(dlow.T, rows).split(ranks)
        delta, bases = [(dlow, a)], list(zip(dys, ctx.weights, strict=True))
        terms = (bases, delta) if ctx.has_dropout else (delta + bases, [])
        inputs = (
            _summed_products(own).view(source.shape) if is_needed else None
            for own, is_needed in zip(terms, ctx.needs_input_grad, strict=False)
        )
        return *inputs, None, None, None, None, *da, *db


class GatedLinear(torch.autograd.Function):
    """As `AdaptedLinears`, for one layer whose input is `x·silu(gate)`. That input is not kept."""

    @staticmethod
    def forward(
        ctx: Any,
        gate: Tensor,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        results: tuple[Tensor, Tensor],
        weight: Tensor,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(gate, x, a, b)
        (out, ctx.low), ctx.weight, ctx.scale = results, weight, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, x, a, b = ctx.saved_tensors
        gates, rows, dy = map(as_rows, (gate, x, dy))
        dlow, db = _through_b(dy, b, ctx.low, ctx.scale)
        span, height, columns, warps, stages = _GLU_TILING
        grid = -(-rows.shape[1] // columns), -(-len(rows) // span)
        dx = dy @ dense(ctx.weight)
        dgate, da = gate.new_empty(gate.shape), a.new_empty(grid[1], *a.shape)
        ops.lora_triton.lora_glu_backward[grid](
            *(gates, rows, dlow.to(dy.dtype), a.contiguous(), dx, dgate, da, *rows.shape),
            *(gates.stride(0), rows.stride(0), len(a), RANK_BLOCK, span, height, columns, stages),
            num_warps=warps,
        )
        return dgate, dx.view(x.shape), da.sum(0), db, None, None, None


def _summed_products(terms: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Each further product reads and writes the whole sum, so the narrow ones go in as one."""
    wide = [term for term in terms[1:] if len(term[1]) > _NARROW]
    lefts, rights = zip(terms[0], *(t for t in terms[1:] if len(t[1]) <= _NARROW), strict=True)
    total = _joined(lefts, 1, lefts[0]) @ _joined([*map(dense, rights)], 0, lefts[0])
    for left, right in wide:
        total.addmm_(left, dense(right))
    return total


def _through_b(dy: Tensor, b: Tensor, low: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The gradients of `x·Aᵀ` and of `B`. Reading `dy` is their whole cost, so it is read once."""
    (rows, width), rank = dy.shape, b.shape[1]
    if rank > RANK_BLOCK:
        return _scaled_product(dy, b.to(dy.dtype), scale), _wide_product(dy.T, low)
    across, down = -(-width // _COLUMNS), -(-rows // _SPAN)
    dlow, db = b.new_empty(across, rows, rank), b.new_empty(down, width, rank)
    ops.lora_triton.lora_backward[across, down](
        *(dy, b.contiguous(), low, dlow, db, rows, width, dy.stride(0), float(scale)),
        *(rank, low.stride(0), RANK_BLOCK, _SPAN, _ROWS, _COLUMNS),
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
