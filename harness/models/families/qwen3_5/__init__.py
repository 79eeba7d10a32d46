"""Qwen3.5: Gated DeltaNet layers with a short conv, and some layers of attention."""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import cattrs
import torch
from safetensors.torch import save

from harness.config import TINY_VOCABULARY
from harness.identity.files import write_atomically
from harness.kernels.bound import Bound
from harness.kernels.packages import qwen_module
from harness.models.families.decoder import Decoder
from harness.models.families.interface import VisionTower
from harness.models.families.proxy import draw_decay, draw_matrix
from harness.models.families.qwen3_5.layers import bound_delta_net, delta_net_kernels
from harness.models.shapes import Shapes, read_shapes

QWEN_SHAPES = {
    "qwen3.5-9b": Shapes(16, 4, 256, 16, 32, 128, 128, 4),
    "qwen3.5-0.8b": Shapes(8, 2, 256, 16, 16, 128, 128, 4),
}
_CARRIED_OVER = ("rms_norm_eps", "rope_parameters", "attention_bias", "hidden_act")
# The endings that PEFT shortens the names in the tower to. The text model has none of them.
_IN_TOWER = (
    r"(.*\.)?(visual(\..*)?|merger(\..*)?|qkv|proj|linear_fc[12]|norm[12]|(pos|patch)_embed)"
)
# A LoRA weight lies upstream of each DeltaNet layer, so a wrong backward shows in a gradient.
LAYER_TYPES = ("full_attention", "linear_attention", "linear_attention", "full_attention")


class Qwen35(Decoder):
    name, types = "qwen3_5", ("qwen3_5", "qwen3_5_text")
    presets: ClassVar = {
        name: shapes.as_json() | {"model_type": "qwen3_5_text", "layer_types": list(LAYER_TYPES)}
        | {"num_hidden_layers": len(LAYER_TYPES)}
        for name, shapes in QWEN_SHAPES.items()
    }  # fmt: skip
    vision_tower = VisionTower("visual", re.compile(_IN_TOWER))
    paired_blocks = fp32_aware = ("Qwen3_5",)
    fuses_attention = True

    def write_proxy(
        self, base: Path, config: Any, folder: Path, device: str, seed: int, *, remote_code: bool
    ) -> Shapes:
        shapes = read_shapes(base).for_device(device)
        settings = {name: getattr(config, name) for name in _CARRIED_OVER}
        save_tiny(build_tiny(shapes, seed, settings), shapes, folder, settings)
        return shapes

    def write_preset(
        self, values: Mapping[str, Any], folder: Path, device: str, seed: int
    ) -> Shapes:
        shapes = cattrs.structure(values, Shapes).for_device(device)
        save_tiny(build_tiny(shapes, seed), shapes, folder)
        return shapes

    def kernels(self, use: str) -> dict[str, str]:
        return delta_net_kernels(use)

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        return bound_delta_net(bound, qwen_module(), "Qwen3_5")


def build_tiny(shapes: Shapes, seed: int, settings: Mapping[str, Any] | None = None) -> Any:
    """The text model cut to four layers, with the head sizes that its kernels depend on.

    It has its output layer, is in BF16, and is drawn on the CPU. `settings` replace the config's.
    """
    qwen = qwen_module()
    # transformers' own initialisation changes between its versions, so draw every weight here.
    with torch.device("meta"):
        model = qwen.Qwen3_5ForCausalLM(qwen.Qwen3_5TextConfig(**tiny_config(shapes, settings)))
    generator = torch.Generator().manual_seed(seed)
    weights = {
        f"model.{name}": _draw(name, parameter.shape, generator).bfloat16()
        for name, parameter in sorted(model.model.named_parameters())
    }
    # Wide enough that a frozen output layer can still be sure of a token.
    weights["lm_head.weight"] = 3 * draw_matrix(model.lm_head.weight.shape, generator).bfloat16()
    model.load_state_dict(weights, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def save_tiny(
    model: torch.nn.Module, shapes: Shapes, folder: Path, settings: Mapping[str, Any] | None = None
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = json.dumps(tiny_config(shapes, settings), indent=2, sort_keys=True)
    (folder / "config.json").write_text(config + "\n")
    # safetensors orders several metadata keys at random, so write one.
    content = save(model.state_dict(), metadata={"format": "pt"})
    write_atomically(folder / "model.safetensors", content)  # `save_file` ignores the umask


def tiny_config(shapes: Shapes, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    config = shapes.as_json() | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": TINY_VOCABULARY,
        "intermediate_size": shapes.hidden_size,
        "num_hidden_layers": len(LAYER_TYPES),
        "layer_types": list(LAYER_TYPES),
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
        "tie_word_embeddings": False,
        "use_cache": False,
    }
    return config | copy.deepcopy(dict(settings or {}))


def _draw(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    uniform = torch.rand(shape, generator=generator)
    if name.endswith(("A_log", "dt_bias")):
        return draw_decay(name, uniform)
    if name.endswith(".bias"):
        return torch.zeros(shape)
    if name.endswith("conv1d.weight"):
        return uniform - 0.5
    if name.endswith("norm.weight"):
        # The gated norm multiplies by its weight, and the others by one plus theirs.
        return torch.full(shape, float("linear_attn" in name))
    return draw_matrix(shape, generator, embeds=name.startswith("embed_tokens"))
