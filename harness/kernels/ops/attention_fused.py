"""Flash attention in Triton, for what PyTorch's does badly or not at all.

PyTorch's has no soft cap on its scores. Its deterministic backward also sums the queries' gradient
in device memory, which at a head size of 256 takes over twice as long as these kernels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from harness.kernels import ops
from harness.kernels.ops.descriptors import is_hopper, launch_with_scratch

_HOPPER_TILINGS = {
    "output": (128, 64, 8, 2),
    "dq": (128, 32, 8, 3),
    "dk": (64, 64, 4, 2),
    "dv": (64, 64, 4, 3),
}
"""In BF16: a program's own tokens, the others that it takes at a time, its warps and its stages."""
_SMALL_TILING = (32, 32, 8, 1)
_LEAST_SIZE = 16


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cap: float | None = None,
    window: int | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Each is (B, T, heads, size). `positions` starts from 0 at each packed row."""
    tokens = torch.arange(q.shape[0] * q.shape[1], device=q.device, dtype=torch.int32)
    back = tokens % q.shape[1] if positions is None else positions.flatten().int()
    first = tokens - (back.clamp(max=window - 1) if window else back)
    size = max(_LEAST_SIZE, 1 << (q.shape[-1] - 1).bit_length())
    flat = (_as_tiles(x.flatten(0, 1), size) for x in (q, k, v))
    output = _Attention.apply(*flat, first, q.shape[-1] ** -0.5, cap and float(cap))
    return output[..., : v.shape[-1]].unflatten(0, q.shape[:2])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor, scale: float, cap: float | None
    ) -> Tensor:
        (tokens, heads, size), out = q.shape, torch.empty_like(q)
        lse = q.new_empty((heads, tokens), dtype=torch.float32)
        ctx.sizes = (tokens, scale, cap, heads, k.shape[1], size)
        kernel = ops.attention_triton.attention_forward
        _launch(kernel, "output", out, q, k, v, first, out, lse, *ctx.sizes)
        ctx.save_for_backward(q, k, v, first, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first, out, lse = ctx.saved_tensors
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        shared = (q, k, v, _as_tiles(dy, q.shape[-1]), lse, torch.empty_like(lse))
        kernels, keys = ops.attention_triton, torch.arange(len(q), device=q.device).int()
        _launch(kernels.attention_backward_queries, "dq", dq, *shared, first, out, dq, *ctx.sizes)
        ends = torch.searchsorted(first, keys, right=True, out_int32=True)
        for name, gradient in (("dk", dk), ("dv", dv)):
            given = (*shared, ends, gradient, *ctx.sizes)
            _launch(kernels.attention_backward_keys, name, gradient, *given, OF_VALUES=name == "dv")
        return dq, dk, dv, None, None, None


def _as_tiles(x: Tensor, size: int) -> Tensor:
    """As the copy engine needs it: contiguous, from a multiple of 16 bytes, and `size` wide."""
    if x.shape[-1] < size:
        x = pad(x, (0, size - x.shape[-1]))
    is_fit = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if is_fit else x.clone(memory_format=torch.contiguous_format)


def _launch(kernel: Any, name: str, result: Tensor, *arguments: Any, **options: Any) -> None:
    # The interpreter has no limit on shared memory, so it runs the tilings that a Hopper does.
    has_room = not result.is_cuda or (is_hopper(result.device) and result.element_size() == 2)
    own, step, warps, stages = _HOPPER_TILINGS[name] if has_room else _SMALL_TILING
    grid = (-(-len(result) // own) * result.shape[1],)
    launch_with_scratch(
        kernel, grid, *arguments, own, step, num_warps=warps, num_stages=stages, **options
    )
