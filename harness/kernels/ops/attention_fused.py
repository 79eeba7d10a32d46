"""Flash attention with a soft cap on its scores, which PyTorch's has no option for."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels import ops


def capped_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cap: float,
    window: int | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Each is (B, T, heads, size). `positions` starts from 0 at each packed row."""
    tokens = torch.arange(q.shape[0] * q.shape[1], device=q.device)
    back = tokens % q.shape[1] if positions is None else positions.flatten()
    first = tokens - (back.clamp(max=window - 1) if window else back)
    flat = (x.flatten(0, 1).contiguous() for x in (q, k, v))
    return _CappedAttention.apply(*flat, first, cap).view(q.shape)


class _CappedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor, cap: float) -> Tensor:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        blocks, ctx.options = _tiling(q, k, cap)
        ops.attention_triton.capped_forward[blocks, q.shape[1]](
            q, k, v, first, out, lse, **ctx.options
        )
        ctx.save_for_backward(q, k, v, first, out, lse)
        ctx.blocks = blocks
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first, out, lse = ctx.saved_tensors
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        shared = (q, k, v, first, dy.contiguous(), lse, (out.float() * dy).sum(-1).contiguous())
        # For each key, one past the last query that sees it.
        ends = torch.searchsorted(first, torch.arange(len(first), device=q.device), right=True)
        kernels = ops.attention_triton
        kernels.capped_backward_queries[ctx.blocks, q.shape[1]](*shared, dq, **ctx.options)
        kernels.capped_backward_keys[ctx.blocks, k.shape[1]](*shared, ends, dk, dv, **ctx.options)
        return dq, dk, dv, None, None


def _tiling(q: Tensor, k: Tensor, cap: float) -> tuple[int, dict[str, Any]]:
    tokens, heads, size = q.shape
    block = 64 if q.element_size() == 2 else 32  # as many as shared memory holds
    return -(-tokens // block), {
        "tokens": tokens,
        "cap": float(cap),
        "scale": size**-0.5,
        "HEADS": heads,
        "KV_HEADS": k.shape[1],
        "SIZE": size,
        "BLOCK": block,
        "BLOCK_D": max(16, 1 << (size - 1).bit_length()),
        "num_warps": 8,
        "num_stages": 1,
    }
