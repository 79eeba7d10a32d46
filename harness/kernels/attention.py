"""Causal attention: whole or in a sliding window, and with or without a cap on its scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from harness.errors import KernelDidNotRun
from harness.kernels import references
from harness.kernels.ops import attention_fused
from harness.kernels.ops.descriptors import is_hopper
from harness.kernels.packing import Packing
from harness.kernels.portable import PORTABLE
from harness.kernels.portable import attention as portable
from harness.kernels.portable.entering import portably

Function = Callable[..., Any]
_FLASH_ALIGNMENT = 8


def attention(backend: str) -> Function:
    """`(q, k, v, window, cap) -> output`, each (B, heads, T, size).

    k and v may have fewer heads, and v a smaller size, as in latent attention. A token sees
    `window` tokens, itself included. `flash` takes no cap.
    """
    if backend == "flash":
        return _with_values_padded(flash_attention)
    if backend == "fused":
        return _transposed(attention_fused.fused_attention)
    if backend == "composed":
        return composed_attention
    if backend == PORTABLE:
        return portably(_portable_attention)
    function, dtype = (
        (references.causal_attention, torch.float64)
        if backend == "stepwise"
        else (composed_attention, torch.float32)  # a cap is no use on scores rounded to BF16
    )
    return lambda q, k, v, **options: function(q.to(dtype), k.to(dtype), v.to(dtype), **options).to(
        q.dtype
    )


def time_major_attention(backend: str) -> Function:
    """As `attention`, with (B, T, heads, size)."""
    return _transposed(attention(backend))


def packed_attention(backend: str) -> Function:
    """`(packing, q, k, v) -> output`, each (1, tokens, heads, size), for rows laid end to end."""
    padded = time_major_attention(backend)

    def run(packing: Packing, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if backend == "fused":
            return attention_fused.fused_attention(q, k, v, positions=packing.positions, **options)
        if backend == "flash" and q.is_cuda and q.shape[-1] % _FLASH_ALIGNMENT == 0:
            return _with_values_padded(_flash_operator)(q, k, v, packing=packing, **options)
        return packing.by_rows(lambda *rows: padded(*rows, **options), q, k, v)

    return run


def flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    if window and q.is_cuda:
        return _transposed(_flash_operator)(q, k, v, window=window)
    mask = ~_unseen(q, window) if window else None
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=not window, enable_gqa=True
        )
    if output.requires_grad and not _made_by_flash(output.grad_fn):
        raise KernelDidNotRun("silent fallback: SDPA did not use its flash back end")
    return output


def composed_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None = None, cap: float | None = None
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if cap:
        scores = cap * (scores / cap).tanh()
    wide = torch.promote_types(q.dtype, torch.float32)
    seen = scores.masked_fill(_unseen(q, window), -torch.inf)
    return seen.softmax(-1, dtype=wide).to(q.dtype) @ v


def _portable_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> Tensor:
    return portable.attend(q, k, v, _unseen(q, window))


def attention_backend(use: str, device: str, precision: str, *, may_fuse: bool) -> str:
    """On CUDA, flash attention takes 16-bit inputs only. Ours has been tuned on Hopper alone."""
    if use == PORTABLE:
        return PORTABLE
    if (device, precision) == ("cuda", "fp32"):
        return "composed"
    return "fused" if use == "fla" and may_fuse and is_hopper(device) else "flash"


def _flash_operator(
    q: Tensor, k: Tensor, v: Tensor, window: int | None = None, packing: Packing | None = None
) -> Tensor:
    """The operator behind SDPA's flash back end, which alone takes a window or packed rows."""
    bounds, longest = None, q.shape[1]
    if packing:
        bounds, longest = packing.bounds.int(), packing.longest
    output, *_ = torch.ops.aten._flash_attention_forward(
        *((x.squeeze(0) if packing else x).contiguous() for x in (q, k, v)),
        *(bounds, bounds, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        **({"window_size_left": window - 1, "window_size_right": 0} if window else {}),
    )
    return output.unsqueeze(0) if packing else output


def _with_values_padded(attend: Function) -> Function:
    """Flash attention wants values as wide as the keys."""

    def run(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if spare := q.shape[-1] - v.shape[-1]:
            return attend(q, k, pad(v, (0, spare)), **options)[..., : v.shape[-1]]
        return attend(q, k, v, **options)

    return run


def _transposed(attend: Function) -> Function:
    return lambda q, k, v, **options: attend(
        *(x.transpose(1, 2) for x in (q, k, v)), **options
    ).transpose(1, 2)


def _unseen(q: Tensor, window: int | None) -> Tensor:
    every = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device)
    return every.triu(1) | every.tril(-window) if window else every.triu(1)


def _made_by_flash(node: Any) -> bool:
    # A head size that had to be padded is sliced back afterwards.
    if node.name().startswith("Slice"):
        node = node.next_functions[0][0]
    return "FlashAttention" in node.name()
