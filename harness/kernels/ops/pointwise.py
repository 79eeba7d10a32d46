"""Qwen3.5's norms, rotation and gates, each in one pass over memory, for frozen weights."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.errors import UsageError
from harness.kernels import ops

_TILE = 2048
_GLU_COLUMNS = 256


def norm(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    *,
    gate: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    """The RMS norm of the last axis, times `1 + weight`, or times `weight·silu(gate)`.

    With `cos` and `sin` as (B, T, R) and `x` as (B, T, heads, size), the first R channels are
    then rotated, channel n with n + R/2.
    """
    require_frozen("norm", weight, cos, sin)
    if cos is not None and sin is not None:
        cos, sin = (table.expand(*x.shape[:-2], -1).contiguous() for table in (cos, sin))
    return _Norm.apply(x, gate, weight.contiguous(), cos, sin, epsilon)


def residual_norm(
    x: Tensor, weight: Tensor, epsilon: float, branch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The residual stream `x + branch`, and its `norm`. Their two gradients meet in one pass."""
    require_frozen("norm", weight)
    branch = None if branch is None else branch.contiguous()
    return _ResidualNorm.apply(x.contiguous(), branch, weight.contiguous(), epsilon)


def glu(gate: Tensor, x: Tensor, *, silu: bool) -> Tensor:
    """`x·silu(gate)`, or `x·sigmoid(gate)`."""
    return _Glu.apply(gate, x, silu)


def require_frozen(kernel: str, *tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise UsageError(f"the fused {kernel} kernel gives no gradient to the base's weights")


def as_rows(x: Tensor) -> Tensor:
    """A matrix whose rows are contiguous, and may lie apart."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Any, weight: Tensor, cos: Any, sin: Any, epsilon: float
    ) -> Tensor:
        rows, gates = as_rows(x), None if gate is None else as_rows(gate)
        ctx.save_for_backward(rows, weight, gates, cos, sin)
        ctx.sizes = (len(rows), 1 if cos is None else x.shape[-2], rows.stride(0), _step(gates))
        ctx.epsilon = epsilon
        out = x.new_empty(x.shape)
        grid, tiling = _norm_tiling(rows, cos)
        ops.pointwise_triton.norm_forward[grid](
            rows, weight, gates, cos, sin, None, None, out, *ctx.sizes, epsilon, **tiling
        )
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, _, gates, cos, _ = saved = ctx.saved_tensors
        dx, dgate = (None if x is None else x.new_empty(dy.shape) for x in (rows, gates))
        dy = as_rows(dy)
        grid, tiling = _norm_tiling(rows, cos)
        ops.pointwise_triton.norm_backward[grid](
            *saved, None, dy, dx, dgate, *ctx.sizes, dy.stride(0), ctx.epsilon, **tiling
        )
        return dx, dgate, None, None, None, None


class _ResidualNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        rows, out = as_rows(x), torch.empty_like(x)
        stream = x.view_as(x) if branch is None else torch.empty_like(x)
        ctx.save_for_backward(x if branch is None else stream, weight)
        ctx.sizes, ctx.epsilon = (len(rows), 1, rows.shape[1], 0), epsilon
        grid, tiling = _norm_tiling(rows, None)
        ops.pointwise_triton.norm_forward[grid](
            x, weight, None, None, None, branch, stream, out, *ctx.sizes, epsilon, **tiling
        )
        return stream, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dstream: Tensor, dy: Tensor) -> tuple[Tensor | None, ...]:
        (stream, weight), dy = ctx.saved_tensors, as_rows(dy)
        dx, (grid, tiling) = torch.empty_like(stream), _norm_tiling(dy, None)
        ops.pointwise_triton.norm_backward[grid](
            *(stream, weight, None, None, None, dstream.contiguous(), dy, dx, None),
            *(*ctx.sizes, dy.stride(0), ctx.epsilon),
            **tiling,
        )
        return dx, dx if ctx.needs_input_grad[1] else None, None, None


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, x: Tensor, silu: bool) -> Tensor:
        gates, rows, out = as_rows(gate), as_rows(x), x.new_empty(x.shape)
        ctx.save_for_backward(gates, rows)
        ctx.sizes, ctx.silu = (*rows.shape, gates.stride(0), rows.stride(0)), silu
        grid, tiling = _glu_tiling(rows)
        ops.pointwise_triton.glu_forward[grid](gates, rows, out, *ctx.sizes, silu, *tiling)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        dgate, dx = (x.new_empty(dy.shape) for x in saved)
        dy = as_rows(dy)
        grid, tiling = _glu_tiling(dy)
        ops.pointwise_triton.glu_backward[grid](
            *saved, dy, dgate, dx, *ctx.sizes, dy.stride(0), ctx.silu, *tiling
        )
        return dgate, dx, None


def _norm_tiling(rows: Tensor, cos: Tensor | None) -> tuple[tuple[int], dict[str, int]]:
    """From the width alone, so that a row's bits do not depend on its batch."""
    count, width = rows.shape
    columns = 1 << (width - 1).bit_length()
    height = max(1, _TILE // columns)
    return (-(-count // height),), {
        "WIDTH": width,
        "HALF": 0 if cos is None else cos.shape[-1] // 2,
        "BLOCK_M": height,
        "BLOCK_N": columns,
        "num_warps": 4 if columns <= _TILE else 8,
    }


def _glu_tiling(rows: Tensor) -> tuple[tuple[int], tuple[int, int]]:
    (count, width), height = rows.shape, _TILE // _GLU_COLUMNS
    return (-(-count // height) * -(-width // _GLU_COLUMNS),), (height, _GLU_COLUMNS)


def _step(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0)
