"""Kimi Linear: layers of Kimi Delta Attention and of latent attention, with routed experts."""

from contextlib import AbstractContextManager
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn.functional import softplus

from harness.kernels.bound import Bound, require_whole_rows
from harness.kernels.packages import modeling
from harness.models.families import layers, proxy
from harness.models.families.hybrid import Hybrid
from harness.models.shapes import Experts, Shapes


class KimiLinear(Hybrid):
    name, types = "kimi_linear", ("kimi_linear",)
    presets: ClassVar = {
        "kimi-linear-48b-a3b": {
            "model_type": "kimi_linear",
            "hidden_size": 2304,
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "kv_lora_rank": 512,
            "q_lora_rank": None,
            "linear_attn_config": {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4},
            "num_experts": 256,
            "num_experts_per_token": 8,
            "moe_intermediate_size": 1024,
            "routed_scaling_factor": 2.446,
            "rms_norm_eps": 1e-5,
        }
    }
    is_ported = True
    fp32_aware = ("KimiLinearTopkRouter", "KimiLinearRMSNormGated")

    def real_shapes(self, config: Any) -> Shapes:
        heads, size = config.linear_num_heads, config.linear_head_dim
        sizes = (config.num_experts_per_tok, config.hidden_size, config.moe_intermediate_size)
        return Shapes(
            # Each head's keys and values are expanded from the latent before the kernel.
            *(config.num_attention_heads, config.num_attention_heads, config.qk_head_dim),
            *(heads, heads, size, size, config.linear_conv_kernel_dim),
            v_head_dim=config.v_head_dim,
            experts=Experts(config.num_local_experts, *sizes),
        )

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        kinds = list(self.proxy_layers)
        first = "dense" if "dense" in config.mlp_layer_types else "sparse"
        return proxy.common_settings(shapes, kinds) | {
            "linear_num_heads": shapes.linear_num_value_heads,
            "linear_attn_config": {},  # it would overrule the sizes beside it
            "mlp_layer_types": [first] + ["sparse"] * (len(kinds) - 1),
            "num_local_experts": proxy.fewer_experts(cast(Experts, shapes.experts), config.n_group),
            "moe_intermediate_size": proxy.EXPERT_WIDTH,
        }

    def kernels(self, use: str) -> dict[str, str]:
        fused = layers.fused_kernels(use, "conv", "norm", "glu")
        return {"kda": use, "conv": use} | layers.expert_kernels(use) | fused

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        fused = {"KimiLinearRMSNorm": layers.rms_norm, "KimiLinearMLP": layers.swiglu_mlp}
        always: layers.Forwards = {
            "KimiLinearDeltaAttention": _delta_attention,
            "KimiLinearTopkRouter": layers.sigmoid_router,
            "KimiLinearExperts": layers.routed_experts,
        }
        return layers.forwards(
            bound, modeling(self.name), {**always, **layers.if_fused(bound, fused)}
        )


def _delta_attention(layer: Any, bound: Bound, hidden_states: Tensor, **given: Any) -> Tensor:
    require_whole_rows(given)
    x, by_head, forget = hidden_states, (-1, layer.head_dim), layer.forget_gate
    projections = (layer.q_proj, layer.k_proj, layer.v_proj)
    # One conv each, so that none is copied into one tensor and out again.
    q, k, v = (
        bound.conv(project(x).mT, weight, activation=layer.activation, **given).mT
        for project, weight in zip(projections, layer.conv1d.weight[:, 0].chunk(3), strict=True)
    )
    # transformers spells this softplus out, and its gradient is NaN for an input past 88.
    rate = softplus(forget.f_b_proj(forget.f_a_proj(x)) + forget.dt_bias.float())
    mixed, _ = bound.kda(
        *(part.unflatten(-1, by_head) for part in (q, k, v)),
        g=rate.unflatten(-1, by_head) * -forget.A_log.float().exp(),
        beta=torch.sigmoid(layer.b_proj(x)),
        **given,
    )
    gate = layer.g_b_proj(layer.g_a_proj(x)).unflatten(-1, by_head)
    if "norm" in bound.usage.backends:
        gated = bound.glu(gate, layers.rms_norm(layer.o_norm, bound, mixed), silu=False)
    else:
        gated = layer.o_norm(mixed, gate)
    return layer.o_proj(gated.flatten(2))
