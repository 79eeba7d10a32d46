"""Qwen3.5's text model cut to four layers, with the head sizes that its kernels depend on."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import asdict
from safetensors.torch import save

from harness.config import TINY_VOCABULARY
from harness.identity.files import write_atomically
from harness.kernels.transformers_path import qwen_module
from harness.models.families.interface import draw_matrix
from harness.models.shapes import Shapes

# A LoRA weight lies upstream of each DeltaNet layer, so a wrong backward shows in a gradient.
LAYER_TYPES = ("full_attention", "linear_attention", "linear_attention", "full_attention")


def build_tiny(shapes: Shapes, seed: int, settings: Mapping[str, Any] | None = None) -> Any:
    """A causal language model in BF16, drawn on the CPU. `settings` replace the config's."""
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
    config = asdict(shapes) | {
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
    if name.endswith("A_log"):
        return (1 + 15 * uniform).log()
    if name.endswith("dt_bias"):
        # Steps from 0.001 to 0.1, as in Gated DeltaNet, so that state survives a chunk boundary.
        return (0.001 * 100**uniform).expm1().log()
    if name.endswith(".bias"):
        return torch.zeros(shape)
    if name.endswith("conv1d.weight"):
        return uniform - 0.5
    if name.endswith("norm.weight"):
        # The gated norm multiplies by its weight, and the others by one plus theirs.
        return torch.full(shape, float("linear_attn" in name))
    return draw_matrix(shape, generator, embeds=name.startswith("embed_tokens"))
