"""Decoders with a sliding window: Mistral, and Gemma 2 and 3. Gemma 2 also caps its scores."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from attrs import evolve

from harness.models.families import proxy
from harness.models.families.decoder import Decoder
from harness.models.families.interface import VisionTower
from harness.models.shapes import Shapes

_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_PROXY_CAP = 0.25
"""A random model's scores are small, and the real cap would leave them as they are."""


class _Windowed(Decoder):
    row_limits = ("max_position_embeddings",)

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        window = config.sliding_window and min(config.sliding_window, proxy.WINDOW)
        return super().proxy_settings(config, shapes) | {"sliding_window": window}


class Mistral(_Windowed):
    name, types = "mistral", ("mistral",)
    presets: ClassVar = {
        "mistral-7b": {
            "model_type": "mistral",
            "hidden_size": 4096,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
            "rms_norm_eps": 1e-5,
        }
    }


class Gemma2(_Windowed):
    name, types = "gemma2", ("gemma2",)
    presets: ClassVar = {
        "gemma-2-2b": _GEMMA
        | {"model_type": "gemma2", "hidden_size": 2304, "sliding_window": 4096}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    }
    shipped_attention = "eager"  # SDPA has no cap, and older transformers drops it in silence

    def lacks(self, config: Mapping[str, Any]) -> set[str]:
        return set() if config.get("attn_logit_softcapping", True) else {"capped_attention"}

    def shapes(self, config: Any, device: str) -> Shapes:
        cap = config.attn_logit_softcapping
        return evolve(super().shapes(config, device), attn_logit_softcapping=cap)

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        cap = config.attn_logit_softcapping and _PROXY_CAP
        return super().proxy_settings(config, shapes) | {"attn_logit_softcapping": cap}

    def kernels(self, use: str) -> dict[str, str]:
        return {"capped_attention": "fused" if use == "fla" else "torch"}


class Gemma3(_Windowed):
    name, types = "gemma3", ("gemma3", "gemma3_text")
    presets: ClassVar = {
        "gemma-3-4b": _GEMMA
        | {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    }
    vision_tower = VisionTower("vision_tower", re.compile(r"(.*\.)?(vision_tower\..*|fc[12])"))
    key_mapping: ClassVar = {
        r"^(language_model\.model|model\.language_model)\.": "model.",
        r"^language_model\.lm_head\.": "lm_head.",
    }
