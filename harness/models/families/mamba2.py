"""The Mamba-2 hybrids: Granite 4 hybrid, Nemotron-H and Falcon-H1. They share one mixer."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, cast

from attrs import evolve
from torch import Tensor
from torch.nn.functional import linear, silu, softplus

from harness.kernels.bound import Bound, require_whole_rows
from harness.kernels.packages import modeling
from harness.models.families import layers, proxy
from harness.models.families.decoder import attention_shapes
from harness.models.families.hybrid import Hybrid
from harness.models.shapes import Experts, Mamba, Shapes

_ROUTED = {"routing", "experts"}
_SHORT_CHUNK = 32
"""Only transformers' scan reads it, and in older versions its memory grows with the square."""
_PEFT_REFUSES = {
    "out_proj": "PEFT refuses it, for the fused Mamba kernel reads its weight directly"
}


class _Mamba2Hybrid(Hybrid):
    def real_shapes(self, config: Any) -> Shapes:
        sizes = (config.mamba_d_head, config.mamba_d_state, config.mamba_n_groups)
        return evolve(
            attention_shapes(config),
            mamba=Mamba(config.mamba_n_heads, *sizes),
            linear_conv_kernel_dim=config.mamba_d_conv,
        )

    def kernels(self, use: str) -> dict[str, str]:
        mixer = dict.fromkeys(("ssd", "conv", "gated_norm"), use)
        return mixer | layers.expert_kernels(use) | layers.fused_kernels(use, "conv", "norm")


class GraniteHybrid(_Mamba2Hybrid):
    name, types = "granitemoehybrid", ("granitemoehybrid",)
    presets: ClassVar = {
        "granite-4.0-h-tiny": {
            "model_type": "granitemoehybrid",
            "hidden_size": 1536,
            "num_attention_heads": 12,
            "num_key_value_heads": 4,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "mamba_n_heads": 48,
            "mamba_d_head": 64,
            "mamba_d_state": 128,
            "mamba_n_groups": 1,
            "num_local_experts": 64,
            "num_experts_per_tok": 6,
            "intermediate_size": 512,
            "shared_intermediate_size": 1024,
            "position_embedding_type": "nope",
            "attention_multiplier": 0.0078125,
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "logits_scaling": 6.0,
            "rms_norm_eps": 1e-5,
        }
    }
    fp32_aware = ("GraniteMoeHybridRMSNormGated",)

    def lacks(self, config: Mapping[str, Any]) -> set[str]:
        # Granite 4 also comes with attention alone, under the same model type.
        kinds = set(config.get("layer_types") or ["mamba"])
        mixer = {"ssd", "conv", "gated_norm"} if kinds <= {"attention", "full_attention"} else set()
        return mixer | (_ROUTED if config.get("num_local_experts") == 0 else set())

    def real_shapes(self, config: Any) -> Shapes:
        sizes = (config.num_experts_per_tok, config.hidden_size, config.intermediate_size)
        experts = Experts(config.num_local_experts, *sizes) if config.num_local_experts else None
        return evolve(super().real_shapes(config), experts=experts)

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        mamba = cast(Mamba, shapes.mamba)
        # Its mixer is a whole number of times as wide as the model, and of whole groups of heads.
        unit = math.lcm(shapes.hidden_size, mamba.head_dim * mamba.groups)
        expand = math.ceil(mamba.heads * mamba.head_dim / unit) * unit // shapes.hidden_size
        kinds = [kind for kind in self.proxy_layers if kind in config.layer_types]
        return super().proxy_settings(config, shapes) | {
            "layer_types": kinds,
            "num_hidden_layers": len(kinds),
            "mamba_expand": expand,
            "mamba_chunk_size": _SHORT_CHUNK,
            "mamba_n_heads": expand * shapes.hidden_size // mamba.head_dim,
            "mamba_n_groups": mamba.groups,
            "num_local_experts": proxy.fewer_experts(shapes.experts) if shapes.experts else 0,
            "intermediate_size": proxy.EXPERT_WIDTH,
            "shared_intermediate_size": proxy.FEED_FORWARD,
        }

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        by_class: layers.Forwards = {
            "GraniteMoeHybridMambaLayer": _mixer,
            "GraniteMoeHybridMoE": _granite_moe,
            "GraniteMoeHybridExperts": layers.routed_experts,
            **layers.if_fused(bound, {"GraniteMoeHybridRMSNorm": layers.rms_norm}),
        }
        return layers.forwards(bound, modeling(self.name), by_class)


class NemotronH(_Mamba2Hybrid):
    name, types = "nemotron_h", ("nemotron_h",)
    presets: ClassVar = {
        "nemotron-3-nano-30b-a3b": {
            "model_type": "nemotron_h",
            "hidden_size": 2688,
            "num_attention_heads": 32,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "hybrid_override_pattern": "MEM*E",
            "mamba_num_heads": 64,
            "mamba_head_dim": 64,
            "ssm_state_size": 128,
            "n_groups": 8,
            "n_routed_experts": 128,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
            "routed_scaling_factor": 2.5,
        }
    }
    is_ported = True
    fp32_aware = ("NemotronHTopkRouter", "NemotronHRMSNormGated", "Zamba2RMSNormGated")
    not_adapted: ClassVar = _PEFT_REFUSES
    # Each layer is a mixer or a feed-forward block alone.
    proxy_layers = ("full_attention", "linear_attention", "moe", "mlp", "linear_attention", "moe")

    def lacks(self, config: Mapping[str, Any]) -> set[str]:
        kinds = config.get("layers_block_type") or config.get("hybrid_override_pattern") or "E"
        return set() if {"moe", "E"} & set(kinds) else _ROUTED

    def real_shapes(self, config: Any) -> Shapes:
        width = config.moe_latent_size or config.hidden_size
        sizes = (config.num_experts_per_tok, width, config.moe_intermediate_size)
        mamba = (config.mamba_head_dim, config.ssm_state_size, config.n_groups)
        return evolve(
            attention_shapes(config),
            mamba=Mamba(config.mamba_num_heads, *mamba),
            linear_conv_kernel_dim=config.conv_kernel,
            experts=None if self.lacking else Experts(config.n_routed_experts, *sizes),
        )

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        mamba = cast(Mamba, shapes.mamba)
        return super().proxy_settings(config, shapes) | {
            "layer_types": [kind for kind in self.proxy_layers if kind in config.layer_types],
            "mamba_num_heads": mamba.heads,
            "n_groups": mamba.groups,
            "chunk_size": _SHORT_CHUNK,
            "n_routed_experts": proxy.fewer_experts(shapes.experts or Experts(), config.n_group),
            "moe_intermediate_size": proxy.EXPERT_WIDTH,
            "moe_shared_expert_intermediate_size": proxy.FEED_FORWARD,
            "moe_latent_size": config.moe_latent_size and proxy.EXPERT_WIDTH,
        }

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        by_class: layers.Forwards = {
            "NemotronHMamba2Mixer": _mixer,
            "NemotronHTopkRouter": layers.sigmoid_router,
            "NemotronHExperts": layers.routed_experts,
            **layers.if_fused(bound, {"NemotronHRMSNorm": layers.rms_norm}),
        }
        return layers.forwards(bound, modeling(self.name), by_class)


class FalconH1(_Mamba2Hybrid):
    name, types = "falcon_h1", ("falcon_h1",)
    presets: ClassVar = {
        "falcon-h1-3b": {
            "model_type": "falcon_h1",
            "hidden_size": 2560,
            "num_attention_heads": 10,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "mamba_d_ssm": 4096,
            "mamba_n_heads": 32,
            "mamba_d_head": 128,
            "mamba_d_state": 256,
            "mamba_n_groups": 1,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "embedding_multiplier": 2**2.5,
            "lm_head_multiplier": 2**-6,
            "key_multiplier": 2**-4.5,
            "attention_out_multiplier": 0.15,
            "ssm_in_multiplier": 0.5,
            "ssm_out_multiplier": 2**-3.5,
            "ssm_multipliers": [2**-1.5, 0.25, 2**-2.5, 0.5, 2**-1.5],
            "mlp_multipliers": [2**-1.5, 0.078125],
            "rope_theta": 1e11,
        }
    }
    fp32_aware = ("FalconH1RMSNormGated",)
    not_adapted: ClassVar = _PEFT_REFUSES
    proxy_layers = ()  # each has a mixer and attention, side by side

    def lacks(self, config: Mapping[str, Any]) -> set[str]:
        return _ROUTED | (set() if config.get("mamba_rms_norm") else {"gated_norm"})

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        mamba = cast(Mamba, shapes.mamba)
        return super().proxy_settings(config, shapes) | {
            "mamba_chunk_size": _SHORT_CHUNK,
            "mamba_d_ssm": mamba.heads * mamba.head_dim,
            "mamba_n_heads": mamba.heads,
            "mamba_n_groups": mamba.groups,
            # The base's own are tiny, and would hide a random layer's faults. None of these is 1,
            # which would hide its being left out.
            "embedding_multiplier": 1.25,
            "lm_head_multiplier": 1.5,
            "key_multiplier": 1.5,
            "attention_out_multiplier": 0.75,
            "ssm_in_multiplier": 1.25,
            "ssm_out_multiplier": 0.75,
            "ssm_multipliers": [0.75, 1.25, 1.5, 1.75, 0.5],
            "mlp_multipliers": [1.25, 0.75],
        }

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        fused = layers.if_fused(bound, {"FalconH1RMSNorm": layers.rms_norm})
        return layers.forwards(bound, modeling(self.name), {"FalconH1Mixer": _falcon_mixer} | fused)


def _mixer(layer: Any, bound: Bound, hidden_states: Tensor, **given: Any) -> Tensor:
    return _mix(layer, bound, layer.in_proj(hidden_states), given)


def _falcon_mixer(layer: Any, bound: Bound, hidden_states: Tensor, **given: Any) -> Tensor:
    projected = layer.in_proj(hidden_states * layer.ssm_in_multiplier)
    return _mix(layer, bound, (projected * layer.mup_vector).to(projected.dtype), given)


def _mix(layer: Any, bound: Bound, projected: Tensor, given: Mapping[str, Any]) -> Tensor:
    """It calls `out_proj`, where transformers' fused path reads its weight and skips its LoRA."""
    require_whole_rows(given)
    width, shared = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
    gate, inputs, dt = projected.split([width, layer.conv_dim, layer.num_heads], dim=-1)
    conv = (layer.conv1d.weight.squeeze(1), layer.conv1d.bias)
    convolved = bound.conv(inputs.mT, *conv, activation=layer.activation, **given).mT
    x, B, C = convolved.split([width, shared, shared], dim=-1)
    y = bound.ssd(
        x.unflatten(-1, (layer.num_heads, -1)),
        softplus(dt.float() + layer.dt_bias).clamp(*layer.time_step_limit),
        *(each.unflatten(-1, (layer.n_groups, -1)) for each in (B, C)),
        -layer.A_log.float().exp(),
        layer.D,
        **given,
    ).flatten(2)
    if not getattr(layer, "mamba_rms_norm", True):
        return layer.out_proj(y * silu(gate))
    norm = layer.norm
    options = {
        "epsilon": norm.variance_epsilon,
        "group_size": getattr(norm, "group_size", width // getattr(norm, "n_groups", 1)),
        "norm_before_gate": getattr(norm, "norm_before_gate", False),
    }
    return layer.out_proj(bound.gated_norm(y, gate, norm.weight, **options))


def _granite_moe(layer: Any, bound: Bound, layer_input: Tensor) -> Tensor:
    """The whole block, for its router gives its results in another order in each transformers."""
    x, router = layer_input.flatten(0, 1), layer.router
    weights, chosen = bound.route(linear(x.to(router.weight.dtype), router.weight), router.top_k)
    return layer.experts(x, chosen, weights).view_as(layer_input)
