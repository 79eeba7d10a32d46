"""Mamba-2's two kernels: the SSD scan, and the gated norm after it. Their weights are frozen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from harness.kernels import references
from harness.kernels.ops.pointwise import require_frozen
from harness.kernels.packages import fla_function
from harness.kernels.packing import Packing

Function = Callable[..., Any]
_CHUNK = 64


def ssd(backend: str, device: str) -> Function:
    """`(x, dt, B, C, A, D) -> (output, final state)`.

    `x` is (rows, T, heads, size), `dt` is (rows, T, heads) and positive, `B` and `C` are
    (rows, T, groups, state size), and the state is (rows, heads, state size, size).
    """
    if backend == "stepwise":
        return references.in_float64(references.ssd)
    if backend == "torch":
        return chunked_ssd
    # fla's `chunk_simple_gla` refuses its backward on Hopper before Triton 3.7.1.
    scan = fla_function("fused_chunk_simple_gla", "fla.ops.simple_gla", device=device)

    def run(
        x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        require_frozen("ssd", A, D)
        q, k = (_for_each_head(shared, x.shape[2]) for shared in (C, B))
        v = (x * dt[..., None]).to(x.dtype)
        y, state = scan(q, k, v, g=dt * A, scale=1.0, **{"output_final_state": True} | options)
        return y.addcmul(x, D[:, None]).to(x.dtype), state

    return run


def packed_ssd(backend: str, device: str) -> Function:
    """`(packing, x, dt, B, C, A, D) -> output`, for rows laid end to end."""
    scan = ssd(backend, device)

    def run(
        packing: Packing, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor
    ) -> Tensor:
        if backend == "fla":
            return scan(x, dt, B, C, A, D, output_final_state=False, cu_seqlens=packing.bounds)[0]
        return packing.by_rows(lambda *rows: scan(*rows, A, D)[0], x, dt, B, C)

    return run


def chunked_ssd(
    x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor, narrow: bool = False
) -> tuple[Tensor, Tensor]:
    """In FP32. With `narrow`, products take operands of x's type, as a fast kernel's do."""
    dtype = x.dtype if narrow else torch.float32

    def product(left: Tensor, right: Tensor) -> Tensor:
        return (left.to(dtype) @ right.to(dtype)).float()

    # As (rows, groups, heads of a group, T, size), so that a group's heads share B and C.
    by_group = (B.shape[2], -1)
    values = (x * dt[..., None]).transpose(1, 2).unflatten(1, by_group)
    decays = (dt * A).mT.unflatten(1, by_group)[..., None]
    keys, queries = (shared.float().transpose(1, 2)[:, :, None] for shared in (B, C))
    state = values.new_zeros(*values.shape[:3], B.shape[3], x.shape[3])
    outputs = []
    chunks = (stream.split(_CHUNK, dim=3) for stream in (queries, keys, values, decays))
    for q, k, v, g in zip(*chunks, strict=True):
        future = torch.ones(g.shape[3], g.shape[3], dtype=torch.bool, device=g.device).triu(1)
        if narrow:  # as a fast kernel has it, though a difference of long sums loses a short one
            gaps = g.cumsum(3) - g.cumsum(3).mT
        else:
            gaps = g.expand(-1, -1, -1, -1, g.shape[3]).tril(-1).cumsum(3)
        between, since_start = gaps.masked_fill(future, -torch.inf).exp(), g.cumsum(3).exp()
        outputs.append(product(product(q, k.mT) * between, v) + product(q, state) * since_start)
        state = state * since_start[..., -1:, :] + product(k.mT, v * between[..., -1:, :].mT)
    y = torch.cat(outputs, dim=3).flatten(1, 2).transpose(1, 2) + x * D[:, None].float()
    return y.to(x.dtype), state.flatten(1, 2)


def gated_norm(backend: str, device: str) -> Function:
    """`(x, gate, weight, epsilon, group_size, norm_before_gate) -> output`."""
    if backend == "stepwise":
        return lambda x, gate, weight, **rest: references.gated_norm(
            x.double(), gate.double(), weight.double(), **rest
        ).to(x.dtype)
    if backend == "torch":
        return composed_gated_norm
    modules = ("fla.modules.norm.layernorm_gated", "fla.modules.layernorm_gated")
    norm = fla_function("rmsnorm_fn", *modules, device=device)
    return lambda x, gate, weight, epsilon, **rest: norm(
        x, weight, None, z=gate, eps=epsilon, **rest
    )


def composed_gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    opening = silu(gate.float())
    groups = (x.float() if norm_before_gate else x * opening).unflatten(-1, (-1, group_size))
    y = (groups * (groups.square().mean(-1, keepdim=True) + epsilon).rsqrt()).flatten(-2) * weight
    return (y * opening if norm_before_gate else y).to(x.dtype)


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    """Not `repeat_interleave`, whose backward adds by index."""
    return shared[:, :, :, None].expand(-1, -1, -1, heads // shared.shape[2], -1).flatten(2, 3)
