"""Each kernel's back ends, under one signature a kernel. None of them falls back to another."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from harness.errors import KernelDidNotRun, NotRun
from harness.kernels import references
from harness.kernels.packages import fla_function, transformers_torch_path
from harness.kernels.packing import Packing

Function = Callable[..., Any]

LAUNCH_EVIDENCE: dict[str, tuple[str, ...]] = {
    "gdn": ("delta_rule_fwd", "delta_rule_bwd"),
    "kda": ("chunk_kda_fwd", "chunk_kda_bwd"),
    "conv": ("conv1d_fwd", "conv1d_bwd"),
}
"""Part of the name of a Triton kernel that fla's forward launches, and one for its backward."""
FUSED_EVIDENCE: dict[str, tuple[str, ...]] = {
    "conv": ("conv_window", "conv_spread"),
    "norm": ("norm_forward", "norm_backward"),
    "glu": ("glu_forward", "glu_backward"),
    "lora": ("delta_product",),
}
"""The same for our own Triton kernels. The backward of `lora` is cuBLAS's."""

_FLA_CHUNK, _FLASH_ALIGNMENT = 64, 8


def gdn(backend: str, device: str) -> Function:
    """`(q, k, v, g, beta, initial_state, cu_seqlens) -> (output, final state)`; q, k are normed."""
    if backend == "stepwise":
        return references.in_float64(references.delta_rule)
    if backend == "fla":
        rule = fla_function("chunk_gated_delta_rule", "fla.ops.gated_delta_rule", device=device)
    else:
        rule = _with_a_key_head_for_each_value_head(
            transformers_torch_path("torch_chunk_gated_delta_rule")
        )

    def run(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True} | options
        return rule(q, k, v, g=g, beta=beta, **options)

    return run


def packed_gdn(backend: str, device: str) -> Function:
    """`(packing, q, k, v, g, beta) -> output`, for rows laid end to end."""
    rule = gdn(backend, device)

    def run(packing: Packing, *inputs: Tensor) -> Tensor:
        if backend != "fla":
            return packing.by_rows(lambda *rows: rule(*rows)[0], *inputs)
        # Left to list the chunks itself, fla would wait for the GPU.
        chunks = packing.chunks(_FLA_CHUNK)
        options = {"cu_seqlens": packing.bounds, "chunk_indices": chunks}
        return rule(*inputs, output_final_state=False, **options)[0]

    return run


def fla_kda(device: str) -> Function:
    """As `gdn`, with a decay for each key channel; given `A_log`, the kernel computes the gate."""
    rule = fla_function("chunk_kda", "fla.ops.kda", device=device)

    def run(**arguments: Tensor) -> tuple[Tensor, Tensor]:
        return rule(
            **arguments,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel="A_log" in arguments,
        )

    return run


def conv(backend: str, device: str) -> Function:
    """`(x, weight, bias) -> (output, final state or None)`, with SiLU and x as (B, T, D)."""
    if backend == "stepwise":
        return references.in_float64(references.causal_conv)
    if backend == "fla":
        modules = ("fla.modules.causal_conv1d", "fla.modules.convolution")
        convolve = fla_function("causal_conv1d", *modules, device=device)
        return lambda x, weight, **options: convolve(
            x, weight, activation="silu", output_final_state="initial_state" in options, **options
        )
    if backend == "torch":
        channels_first = transformers_torch_path("causal_conv1d_fn")
    else:
        channels_first = _causal_conv1d_package(device)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, None]:
        return channels_first(x.mT, weight, bias, activation="silu").mT, None

    return run


def attention(backend: str) -> Function:
    """Causal `(q, k, v) -> output`, each (B, heads, T, size), with fewer heads for k and v."""
    return flash_attention if backend == "flash" else composed_attention


def time_major_attention(backend: str) -> Function:
    """As `attention`, with (B, T, heads, size)."""
    attend = attention(backend)
    return lambda *rows: attend(*(x.transpose(1, 2) for x in rows)).transpose(1, 2)


def packed_attention(backend: str) -> Function:
    """`(packing, q, k, v) -> output`, each (1, tokens, heads, size), for rows laid end to end."""
    padded = time_major_attention(backend)

    def run(packing: Packing, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if backend == "flash" and q.is_cuda and q.shape[-1] % _FLASH_ALIGNMENT == 0:
            return _flash_on_packed_rows(packing, q, k, v)
        return packing.by_rows(padded, q, k, v)

    return run


def _flash_on_packed_rows(packing: Packing, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The operator behind SDPA's flash back end, which alone takes rows of several lengths."""
    bounds, longest = packing.bounds.int(), max(packing.lengths)
    output, *_ = torch.ops.aten._flash_attention_forward(
        *(x.squeeze(0).contiguous() for x in (q, k, v)),
        *(bounds, bounds, longest, longest),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
    )
    return output.unsqueeze(0)


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        output = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    if output.requires_grad and not _made_by_flash(output.grad_fn):
        raise KernelDidNotRun("silent fallback: SDPA did not use its flash back end")
    return output


def composed_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    wide = torch.promote_types(q.dtype, torch.float32)
    return scores.masked_fill(future, -torch.inf).softmax(-1, dtype=wide).to(q.dtype) @ v


def attention_backend(device: str, precision: str) -> str:
    """On CUDA, flash attention takes 16-bit inputs only."""
    return "composed" if (device, precision) == ("cuda", "fp32") else "flash"


def _made_by_flash(node: Any) -> bool:
    # A head size that had to be padded is sliced back afterwards.
    if node.name().startswith("Slice"):
        node = node.next_functions[0][0]
    return "FlashAttention" in node.name()


def _with_a_key_head_for_each_value_head(rule: Function) -> Function:
    """Older transformers repeats the key heads in the layer, and not in this function."""

    def run(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for x in (q, k))
        return rule(q, k, v, **options)

    return run


def _causal_conv1d_package(device: str) -> Function:
    if device != "cuda":
        raise NotRun("the causal-conv1d package runs on CUDA only")
    try:
        return import_module("causal_conv1d").causal_conv1d_fn
    except ImportError as error:
        raise NotRun(f"causal-conv1d cannot be imported: {error}") from error
