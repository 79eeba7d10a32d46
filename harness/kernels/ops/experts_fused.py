"""The parts of a mixture of experts that never wait for the GPU: gather, products and sum."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import grouped_mm, pad

from harness.kernels import ops
from harness.kernels.ops.delta import Factors
from harness.kernels.ops.pointwise import require_frozen

_TILE = 4096
_ALIGNMENT = 8
"""A grouped product wants rows of a multiple of 16 bytes."""


def gather(x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
    """`x[tokens]`. `places` is (tokens, top_k), and says where each token's copies are."""
    return _Gather.apply(x, tokens, places)


def weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of its `rows[places]` times `weights`, rounded once."""
    return _WeightedSum.apply(rows, places, weights.float().contiguous())


def frozen_product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The rows up to `ends[0]` times `weight[0]ᵀ`, and so on. It does not keep the rows."""
    require_frozen("experts", weight)
    return _FrozenProduct.apply(rows, weight, ends)


def delta(rows: Tensor, factors: Factors, ends: Tensor) -> Tensor:
    """In mixed precision: the FP32 factors are rounded to the type of the rows."""
    spare = -factors.a.shape[1] % _ALIGNMENT
    a = pad(factors.a, (0, 0, 0, spare)).to(rows.dtype).contiguous()
    b = pad(factors.b * factors.scale, (0, spare)).to(rows.dtype).contiguous()
    return grouped_mm(grouped_mm(rows, a.mT, offs=ends), b.mT, offs=ends)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, drows: Tensor) -> tuple[Tensor | None, ...]:
        return _sum(drows.contiguous(), ctx.saved_tensors[0], None), None, None


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, places, weights)
        return _sum(rows, places, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, places, weights = ctx.saved_tensors
        drows, dweights = torch.empty_like(rows), torch.empty_like(weights)
        grid, tiling = _tiling(rows, places)
        ops.experts_triton.experts_spread[grid](
            rows, places, weights, dy.contiguous(), drows, dweights, len(places), **tiling
        )
        return drows, None, dweights


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(weight, ends)
        return grouped_mm(rows, weight.mT, offs=ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, ends = ctx.saved_tensors
        return grouped_mm(dy.contiguous(), weight, offs=ends), None, None


def _sum(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    out = rows.new_empty(len(places), rows.shape[1])
    grid, tiling = _tiling(rows, places)
    ops.experts_triton.experts_sum[grid](rows, places, weights, out, len(places), **tiling)
    return out


def _tiling(rows: Tensor, places: Tensor) -> tuple[tuple[int], dict[str, int]]:
    (tokens, top_k), width = places.shape, rows.shape[1]
    columns = 1 << (width - 1).bit_length()
    height = max(1, _TILE // columns)
    sizes = {"WIDTH": width, "TOP_K": top_k, "BLOCK_M": height, "BLOCK_N": columns}
    return (-(-tokens // height),), sizes | {"num_warps": 8}
