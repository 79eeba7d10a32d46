"""The layers of Qwen3.5 and its kin on the fused kernels. Their linear layers run as before."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from harness.errors import HarnessError
from harness.kernels.bound import Bound, require_whole_rows
from harness.kernels.ops import lora
from harness.kernels.patching import replaced
from harness.kernels.recomputing import cheap_part
from harness.models.families.layers import forwards, require_silu, swiglu_mlp


def delta_net_kernels(use: str) -> dict[str, str]:
    fused = dict.fromkeys(("conv", "norm", "glu"), "fused") if use == "fla" else {}
    return {"gdn": use, "conv": use} | fused


def bound_delta_net(bound: Bound, code: Any, prefix: str) -> AbstractContextManager[None]:
    """`code` is transformers' module, in which the names of the classes start with `prefix`."""
    if bound.usage.backends["conv"] != "fused":
        return replaced(code, torch_chunk_gated_delta_rule=bound.gdn, causal_conv1d_fn=bound.conv)
    fused: dict[str, Callable[..., Any]] = {
        "DecoderLayer": _decoder_layer,
        "RMSNorm": _norm,
        "MLP": swiglu_mlp,
        "Attention": _attention,
        "GatedDeltaNet": _delta_net,
    }
    return forwards(bound, code, {prefix + name: forward for name, forward in fused.items()})


def _decoder_layer(layer: Any, bound: Bound, hidden_states: Tensor, **given: Any) -> Tensor:
    first, second = layer.input_layernorm, layer.post_attention_layernorm
    stream, x = bound.residual_norm(hidden_states, first.weight, first.eps)
    is_linear = hasattr(layer, "linear_attn")
    mixed = layer.linear_attn(x, **given) if is_linear else layer.self_attn(x, **given)[0]
    stream, x = bound.residual_norm(stream, second.weight, second.eps, mixed)
    return stream + layer.mlp(x)


def _norm(layer: Any, bound: Bound, x: Tensor) -> Tensor:
    return bound.norm(x, layer.weight, layer.eps)


def _attention(
    layer: Any,
    bound: Bound,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **given: Any,
) -> tuple[Tensor, None]:
    require_whole_rows(given)
    x, size, (cos, sin) = hidden_states, layer.head_dim, position_embeddings
    q, k, v = lora.project(x, layer.q_proj, layer.k_proj, layer.v_proj)
    q, gate = q.unflatten(-1, (-1, 2 * size)).chunk(2, dim=-1)
    k, v = k.unflatten(-1, (-1, size)), v.unflatten(-1, (-1, size))
    q = bound.norm(q, layer.q_norm.weight, layer.q_norm.eps, cos=cos, sin=sin)
    k = bound.norm(k, layer.k_norm.weight, layer.k_norm.eps, cos=cos, sin=sin)
    mixed, _ = bound.attention(
        layer,
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        None,
        scaling=layer.scaling,
        dropout=layer.attention_dropout if layer.training else 0.0,
        packing=given.get("packing"),
        decoding=given.get("decoding"),
    )
    return layer.o_proj(bound.glu(gate, mixed, silu=False).flatten(2)), None


def _delta_net(layer: Any, bound: Bound, hidden_states: Tensor, **given: Any) -> Tensor:
    require_whole_rows(given)
    require_silu(layer.activation)
    if layer.conv1d.bias is not None:
        raise HarnessError("the fused conv takes no bias: set kernels.use: torch")
    x, packing, by_head = hidden_states, given.get("packing"), (-1, layer.head_v_dim)
    cache, weight = given.get("decoding"), layer.conv1d.weight.squeeze(1)
    sizes = (layer.key_dim, layer.key_dim, layer.value_dim)

    def convolve(qkv: Tensor) -> tuple[Tensor, ...]:
        return bound.split_conv(qkv, weight, sizes, packing.positions if packing else None)

    def mix(qkv: Tensor, gate: Tensor, beta: Tensor, decay: Tensor) -> Tensor:
        if cache:
            joined = cache.convolve(lambda rows: torch.cat(convolve(rows), -1), qkv, weight, None)
        q, k, v = joined.split(sizes, -1) if cache else convolve(qkv)
        # The kernel reads each key head for its group of value heads, so none is repeated.
        q, k = (keys.unflatten(-1, (-1, layer.head_k_dim)) for keys in (q, k))
        mixed, _ = bound.gdn(
            q, k, v.unflatten(-1, by_head), g=decay, beta=beta, packing=packing, decoding=cache
        )
        normed = bound.norm(mixed, layer.norm.weight, layer.norm.variance_epsilon, gate=gate)
        return layer.out_proj(normed.flatten(2))

    qkv, gate, b, a = _project(layer, x)
    decay = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)
    return cheap_part(mix, qkv, gate, b.sigmoid(), decay)


def _project(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """The queries, keys and values in one; the gate by head; and what beta and the decay follow."""
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next interleaves them, a key head at a time
        *qkv, gate, b, a = layer.fix_query_key_value_ordering(
            *lora.project(x, layer.in_proj_qkvz, layer.in_proj_ba)
        )
        return torch.cat([part.flatten(2) for part in qkv], dim=-1), gate, b, a
    qkv, gate, b, a = lora.project(
        x, layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    )
    return qkv, gate.unflatten(-1, (-1, layer.head_v_dim)), b, a
