"""The back ends of the delta rules and the convs, and the Triton kernels that prove each one ran.

A kernel has one signature for all its back ends, and none of them falls back to another.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, cast

from torch import Tensor
from torch.nn.functional import pad

from harness.errors import NotRun
from harness.kernels import references
from harness.kernels.chunked_rule import chunked_delta_rule
from harness.kernels.packages import fla_function, transformers_torch_path
from harness.kernels.packing import CHUNK, Packing, by_rows
from harness.kernels.portable import PORTABLE
from harness.kernels.portable.conv import conv as portable_conv
from harness.kernels.portable.delta_rule import delta_rule as portable_rule
from harness.kernels.portable.entering import portably

Function = Callable[..., Any]

LAUNCH_EVIDENCE: dict[str, tuple[str, ...]] = {
    "gdn": ("delta_rule_fwd", "delta_rule_bwd"),
    "kda": ("chunk_kda_fwd", "chunk_kda_bwd"),
    "conv": ("conv1d_fwd", "conv1d_bwd"),
    "gated_conv": ("conv1d_fwd", "conv1d_bwd"),
    "ssd": ("fused_chunk_fwd", "fused_chunk_bwd"),
    "gated_norm": ("layer_norm_fwd", "layer_norm_bwd"),
}
"""Part of the name of a Triton kernel that fla's forward launches, and one for its backward."""
FUSED_EVIDENCE: dict[str, tuple[str, ...]] = {
    "conv": ("conv_window", "conv_spread"),
    "norm": ("norm_forward", "norm_backward"),
    "glu": ("glu_forward", "glu_backward"),
    "experts": ("experts_sum", "experts_spread"),
    "attention": ("attention_forward", "attention_backward"),
    "capped_attention": ("attention_forward", "attention_backward"),
    "lora": ("delta_product",),
}
"""The same for our own Triton kernels. At a high rank, the backward of `lora` is cuBLAS's."""

_KDA_CHUNK, _SHORT_CHUNKS = 16, (16, 32)


def gdn(backend: str, device: str) -> Function:
    """`(q, k, v, g, beta, initial_state, cu_seqlens) -> (output, final state)`; q, k are normed."""
    if backend == "stepwise":
        return references.in_float64(references.delta_rule)
    if backend == PORTABLE:
        return portably(portable_rule)
    if backend == "fla":
        rule = fla_function("chunk_gated_delta_rule", "fla.ops.gated_delta_rule", device=device)
    else:
        rule = _transformers_delta_rule()

    def run(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True} | options
        return rule(q, k, v, g=g, beta=beta, **options)

    return run


def packed_gdn(backend: str, device: str) -> Function:
    """`(packing, q, k, v, g, beta) -> output`, for rows laid end to end."""
    rule = gdn(backend, device)
    if backend == PORTABLE:
        rule = partial(rule, output_final_state=False)

    def run(packing: Packing, *inputs: Tensor) -> Tensor:
        if backend != "fla":
            return packing.by_rows(lambda *rows: rule(*rows)[0], *inputs)
        # Left to list the chunks itself, fla would wait for the GPU.
        options = {"cu_seqlens": packing.bounds, "chunk_indices": packing.chunks}
        return rule(*inputs, output_final_state=False, **options)[0]

    return run


def kda(backend: str, device: str) -> Function:
    """As `gdn`, with a decay for each key channel. Given `A_log`, fla's computes the gate too."""
    if backend == "stepwise":
        return references.in_float64(references.delta_rule)
    if backend == "torch":
        return _kda_in_fp32
    rule = fla_function("chunk_kda", "fla.ops.kda", device=device)

    def run(
        q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        fixed = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": "A_log" in options}
        options = {"output_final_state": True} | fixed | options
        return rule(q=q, k=k, v=v, g=g, beta=beta, **options)

    return run


def packed_kda(backend: str, device: str) -> Function:
    """As `packed_gdn`."""
    rule = kda(backend, device)

    def run(packing: Packing, *inputs: Tensor) -> Tensor:
        if backend != "fla":
            return packing.by_rows(lambda *rows: rule(*rows)[0], *inputs)
        options = {"cu_seqlens": packing.bounds, "cu_seqlens_cpu": packing.host_bounds}
        return rule(*inputs, output_final_state=False, **options)[0]

    return run


def _kda_in_fp32(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    # A chunk holds a decay for each pair of its tokens and each channel, so it is kept short.
    output, state = chunked_delta_rule(q, k, v.float(), g, beta, chunk_size=_KDA_CHUNK, **options)
    return output.to(v.dtype), state


def conv(backend: str, device: str) -> Function:
    """`(x, weight, bias) -> (output, final state or None)`, with SiLU and x as (B, T, D)."""
    if backend == "stepwise":
        return references.in_float64(references.causal_conv)
    if backend == PORTABLE:
        return portably(portable_conv)
    if backend == "fla":
        convolve = _fla_conv(device)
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


def gated_conv(backend: str, device: str) -> Function:
    """LFM2's `(x, weight, bias, packing) -> output`. `x` has both gates and then the input."""
    if backend == "stepwise":
        exact = references.in_float64(lambda *given: (references.gated_conv(*given), None))
        return lambda x, weight, bias=None, packing=None: by_rows(
            packing, lambda rows: exact(rows, weight, bias=bias)[0], x
        )
    convolve = _fla_conv(device) if backend == "fla" else None

    def run(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, packing: Packing | None = None
    ) -> Tensor:
        before, after, inputs = x.chunk(3, dim=-1)
        if not convolve:
            return after * by_rows(packing, partial(_shifted_sum, weight, bias), before * inputs)
        bounds = {}
        if packing:
            bounds = {"cu_seqlens": packing.bounds, "chunk_indices": packing.chunks}
        return after * convolve(before * inputs, weight, bias, **bounds)[0]

    return run


def _shifted_sum(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    padded = pad(x.float(), (0, 0, weight.shape[1] - 1, 0))
    total = sum(padded[:, lag : lag + x.shape[1]] * tap for lag, tap in enumerate(weight.T))
    return cast(Tensor, total if bias is None else total + bias).to(x.dtype)


def _fla_conv(device: str) -> Function:
    modules = ("fla.modules.causal_conv1d", "fla.modules.convolution")
    return fla_function("causal_conv1d", *modules, device=device)


def _transformers_delta_rule() -> Function:
    rule = transformers_torch_path("torch_chunk_gated_delta_rule")

    def run(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        # Older transformers repeats the key heads in the layer, and not in this function.
        q, k = (x.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for x in (q, k))
        # It pads a short row to a whole chunk.
        chunk = next((size for size in _SHORT_CHUNKS if q.shape[1] <= size), CHUNK)
        return rule(q, k, v, chunk_size=chunk, **options)

    return run


def _causal_conv1d_package(device: str) -> Function:
    if device != "cuda":
        raise NotRun("the causal-conv1d package runs on CUDA only")
    try:
        return import_module("causal_conv1d").causal_conv1d_fn
    except ImportError as error:
        raise NotRun(f"causal-conv1d cannot be imported: {error}") from error
