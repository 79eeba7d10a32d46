"""Qwen3.5: Gated DeltaNet layers with a short conv, and some layers of attention."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

from harness.kernels.binding import Usage, bound_conv, bound_gdn
from harness.kernels.patching import replaced
from harness.kernels.transformers_path import qwen_module, transformers_torch_path
from harness.models.families.decoder import Decoder
from harness.models.families.interface import ModelFamily, VisionTower, model_types
from harness.models.families.qwen3_5.layers import fused_layers
from harness.models.families.qwen3_5.tiny import build_tiny, save_tiny
from harness.models.shapes import Shapes, read_shapes

_TYPES = ("qwen3_5", "qwen3_5_text")
_CARRIED_OVER = ("rms_norm_eps", "rope_parameters", "attention_bias", "hidden_act")
_TORCH_FUNCTIONS = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn")
_WITH_A_CACHE = ("torch_recurrent_gated_delta_rule", "causal_conv1d_update")
# The endings that PEFT shortens the names in the tower to. The text model has none of them.
_IN_TOWER = (
    r"(.*\.)?(visual(\..*)?|merger(\..*)?|qkv|proj|linear_fc[12]|norm[12]|(pos|patch)_embed)"
)


class Qwen35(ModelFamily):
    presets: ClassVar = {
        "qwen3.5-9b": Shapes(16, 4, 256, 16, 32, 128, 128, 4),
        "qwen3.5-0.8b": Shapes(8, 2, 256, 16, 16, 128, 128, 4),
    }
    vision_tower = VisionTower("visual", re.compile(_IN_TOWER))
    paired_blocks = fp32_aware = ("Qwen3_5",)

    def accepts(self, config: Mapping[str, Any]) -> bool:
        return not model_types(config).isdisjoint(_TYPES)

    def require_trainable(self, config: Any) -> None:
        if config.model_type not in _TYPES:  # another model's wrapper around this text model
            Decoder().require_trainable(config)

    def write_proxy(
        self, base: Path, config: Any, folder: Path, device: str, seed: int, *, remote_code: bool
    ) -> Shapes:
        shapes = read_shapes(base).for_device(device)
        settings = {name: getattr(config, name) for name in _CARRIED_OVER}
        save_tiny(build_tiny(shapes, seed, settings), shapes, folder, settings)
        return shapes

    def write_preset(self, shapes: Shapes, folder: Path, seed: int) -> None:
        save_tiny(build_tiny(shapes, seed), shapes, folder)

    def kernels(self, use: str) -> dict[str, str]:
        fused = dict.fromkeys(("conv", "norm", "glu"), "fused") if use == "fla" else {}
        return {"gdn": use, "conv": use} | fused

    def bind_layers(self, usage: Usage, device: str) -> AbstractContextManager[None]:
        gdn = bound_gdn(usage, device)
        if usage.backends["conv"] == "fused":
            return fused_layers(usage, gdn)
        conv = bound_conv(usage, device)
        return replaced(qwen_module(), torch_chunk_gated_delta_rule=gdn, causal_conv1d_fn=conv)

    def transformers_layers(self) -> AbstractContextManager[None]:
        names = (*_TORCH_FUNCTIONS, *_WITH_A_CACHE)
        return replaced(qwen_module(), **{name: transformers_torch_path(name) for name in names})


class Qwen35Moe(Decoder):
    """Its experts have no gate, so it is not trained. Adapters from elsewhere install on it."""

    vision_tower, fp32_aware = Qwen35.vision_tower, Qwen35.fp32_aware

    def accepts(self, config: Mapping[str, Any]) -> bool:
        return not model_types(config).isdisjoint(("qwen3_5_moe", "qwen3_5_moe_text"))
