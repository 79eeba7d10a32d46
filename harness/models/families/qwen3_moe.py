"""Qwen's mixtures of experts: Qwen3-MoE on attention, and two on Qwen3.5's hybrid layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, cast

from attrs import evolve
from torch import Tensor

from harness.kernels.bound import Bound, require_whole_rows
from harness.kernels.packages import modeling
from harness.models.families import layers, proxy
from harness.models.families.hybrid import Hybrid
from harness.models.families.qwen3_5 import Qwen35
from harness.models.families.qwen3_5.layers import bound_delta_net, delta_net_kernels
from harness.models.shapes import Experts, Shapes

_HYBRID = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}


class _QwenMoe(Hybrid):
    prefix: ClassVar[str]
    """Of its classes in transformers."""
    not_adapted: ClassVar = {"shared_expert_gate": "it weighs the shared expert, as a router does"}

    def real_shapes(self, config: Any) -> Shapes:
        sizes = (config.num_experts_per_tok, config.hidden_size, config.moe_intermediate_size)
        return evolve(super().real_shapes(config), experts=Experts(config.num_experts, *sizes))

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        settings = super().proxy_settings(config, shapes) | {
            "num_experts": proxy.fewer_experts(cast(Experts, shapes.experts)),
            "moe_intermediate_size": proxy.EXPERT_WIDTH,
        }
        if hasattr(config, "shared_expert_intermediate_size"):
            settings["shared_expert_intermediate_size"] = proxy.EXPERT_WIDTH
        if hasattr(config, "decoder_sparse_step"):
            has_dense = config.decoder_sparse_step > 1 or config.mlp_only_layers
            settings |= {"decoder_sparse_step": 1, "mlp_only_layers": [0] if has_dense else []}
        return settings

    def kernels(self, use: str) -> dict[str, str]:
        return delta_net_kernels(use) | layers.expert_kernels(use)

    @contextmanager
    def bind_layers(self, bound: Bound) -> Iterator[None]:
        code = modeling(self.name)
        with bound_delta_net(bound, code, self.prefix), layers.forwards(bound, code, self._routed):
            yield

    @property
    def _routed(self) -> layers.Forwards:
        return {
            f"{self.prefix}TopKRouter": layers.softmax_router,
            f"{self.prefix}Experts": layers.routed_experts,
        }


class Qwen35Moe(_QwenMoe):
    name, prefix, types = "qwen3_5_moe", "Qwen3_5Moe", ("qwen3_5_moe", "qwen3_5_moe_text")
    presets: ClassVar = {
        "qwen3.5-35b-a3b": _HYBRID
        | {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8}
    }
    vision_tower, fp32_aware = Qwen35.vision_tower, Qwen35.fp32_aware


class Qwen3Next(_QwenMoe):
    name, prefix, types = "qwen3_next", "Qwen3Next", ("qwen3_next",)
    presets: ClassVar = {
        "qwen3-next-80b-a3b": _HYBRID
        | {"model_type": "qwen3_next", "num_experts": 512, "num_experts_per_tok": 10}
    }
    fp32_aware = ("Qwen3Next",)


class Qwen3Moe(_QwenMoe):
    name, prefix, types = "qwen3_moe", "Qwen3Moe", ("qwen3_moe",)
    presets: ClassVar = {
        "qwen3-30b-a3b": {
            "model_type": "qwen3_moe",
            "hidden_size": 2048,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
            "rope_theta": 1e6,
        }
    }
    fp32_aware, proxy_layers = ("Qwen3MoeTopKRouter",), ()
    paired_blocks = ("Qwen3",)

    def kernels(self, use: str) -> dict[str, str]:
        return layers.expert_kernels(use) | layers.fused_kernels(use, "norm")

    @contextmanager
    def bind_layers(self, bound: Bound) -> Iterator[None]:
        fused = layers.if_fused(
            bound, {"Qwen3MoeRMSNorm": layers.rms_norm, "Qwen3MoeAttention": _attention}
        )
        with layers.forwards(bound, modeling(self.name), {**self._routed, **fused}):
            yield


def _attention(
    layer: Any,
    bound: Bound,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Any = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """With the norm and the rotation of the queries, and of the keys, in one kernel."""
    require_whole_rows(given)
    projections, (cos, sin) = (layer.q_proj, layer.k_proj, layer.v_proj), position_embeddings
    q, k, v = (each(hidden_states).unflatten(-1, (-1, layer.head_dim)) for each in projections)
    q = layers.rms_norm(layer.q_norm, bound, q, cos=cos, sin=sin).transpose(1, 2)
    k = layers.rms_norm(layer.k_norm, bound, k, cos=cos, sin=sin).transpose(1, 2)
    options = {"scaling": layer.scaling, "sliding_window": layer.sliding_window}
    mixed, _ = bound.attention(layer, q, k, v.transpose(1, 2), attention_mask, **options, **given)
    return layer.o_proj(mixed.flatten(2)), None
