"""LFM2: layers of a gated short conv, and some layers of attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from attrs import evolve
from torch import Tensor

from harness.kernels.bound import Bound, require_whole_rows
from harness.kernels.packages import modeling
from harness.kernels.patching import replaced
from harness.models.families import layers
from harness.models.families.hybrid import Hybrid
from harness.models.shapes import Shapes


class Lfm2(Hybrid):
    name, types = "lfm2", ("lfm2",)
    presets: ClassVar = {
        "lfm2-1.2b": {
            "model_type": "lfm2",
            "hidden_size": 2048,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "num_hidden_layers": 16,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14],
            "conv_L_cache": 3,
            "conv_bias": False,
            "rope_theta": 1e6,
        }
    }
    proxy_layers = ("full_attention", "conv", "conv", "full_attention")

    def real_shapes(self, config: Any) -> Shapes:
        return evolve(super().real_shapes(config), linear_conv_kernel_dim=config.conv_L_cache)

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        return super().proxy_settings(config, shapes) | {"full_attn_idxs": None}

    def kernels(self, use: str) -> dict[str, str]:
        return {"gated_conv": use} | layers.fused_kernels(use, "norm", "glu")

    @contextmanager
    def bind_layers(self, bound: Bound) -> Iterator[None]:
        code = modeling(self.name)
        whole = code.Lfm2Model.forward

        def forward(model: Any, *arguments: Any, **given: Any) -> Any:
            # Of its keywords, older transformers passes this one alone on to the conv.
            rows = {name: given.get(name) for name in ("packing", "decoding")}
            return whole(model, *arguments, **given, seq_idx=rows)

        fused = layers.if_fused(bound, {"Lfm2RMSNorm": layers.rms_norm, "Lfm2MLP": _mlp})
        with (
            replaced(code.Lfm2Model, forward=forward),
            layers.forwards(bound, code, {"Lfm2ShortConv": _short_conv} | fused),
        ):
            yield


def _short_conv(
    layer: Any, bound: Bound, hidden_states: Tensor, seq_idx: dict[str, Any], **given: Any
) -> Tensor:
    require_whole_rows(given)
    conv = (layer.conv.weight.squeeze(1), layer.conv.bias)
    return layer.out_proj(bound.gated_conv(layer.in_proj(hidden_states), *conv, **seq_idx))


def _mlp(layer: Any, bound: Bound, x: Tensor) -> Tensor:
    return layers.swiglu(bound, layer.w1(x), layer.w3(x), layer.w2)
