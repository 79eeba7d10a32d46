"""OLMo hybrid: Gated DeltaNet layers whose beta reaches 2, and some layers of attention."""

from contextlib import AbstractContextManager
from typing import ClassVar

from harness.kernels.bound import Bound
from harness.kernels.packages import modeling
from harness.kernels.patching import replaced
from harness.models.families import layers
from harness.models.families.hybrid import Hybrid


class OlmoHybrid(Hybrid):
    name, types = "olmo_hybrid", ("olmo_hybrid",)
    presets: ClassVar = {
        "olmo-hybrid-7b": {
            "model_type": "olmo_hybrid",
            "hidden_size": 3840,
            "num_attention_heads": 30,
            "num_key_value_heads": 30,
            "linear_num_key_heads": 30,
            "linear_num_value_heads": 30,
            "linear_key_head_dim": 96,
            "linear_value_head_dim": 192,
            "linear_allow_neg_eigval": True,
        }
    }
    fp32_aware = ("OlmoHybridRMSNormGated",)

    def kernels(self, use: str) -> dict[str, str]:
        return {"gdn": use, "conv": use} | layers.fused_kernels(use, "conv")

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        code = modeling(self.name)
        return replaced(code, torch_chunk_gated_delta_rule=bound.gdn, causal_conv1d_fn=bound.conv)
