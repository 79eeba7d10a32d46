"""Causal decoders that mix tokens by attention alone, such as Llama and GPT-2."""

import copy
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import asdict, evolve

from harness.config import TINY_VOCABULARY
from harness.errors import UsageError
from harness.identity.base import CONFIG, code_files
from harness.identity.weights import safetensors_in
from harness.models.families.interface import ModelFamily, draw_matrix
from harness.models.shapes import SHAPES_FILE, Shapes

_FEED_FORWARD = 512
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


class Decoder(ModelFamily):
    paired_blocks = ("Llama", "Mistral", "Qwen2", "Qwen3")

    def accepts(self, config: Mapping[str, Any]) -> bool:
        """An adapter installs on any model. Only training asks more."""
        return True

    def require_trainable(self, config: Any) -> None:
        kinds = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
        if config.is_encoder_decoder or getattr(config, "is_decoder", None) is False:
            problem = "is no causal decoder"
        elif config.get_text_config() is not config:
            problem = "is multimodal"
        elif kinds:
            problem = f"has {', '.join(sorted(kinds))} layers, whose kernels have no gate"
        else:
            return
        raise UsageError(
            f"the base, a {config.model_type}, {problem}; the pipeline takes dense Qwen3.5, and "
            "causal decoders made of attention. For another model, see harness.stage"
        )

    def write_proxy(
        self, base: Path, config: Any, folder: Path, device: str, seed: int, *, remote_code: bool
    ) -> Shapes:
        shapes = _decoder_shapes(config, device)
        _build_decoder(_shrunk(config, shapes), seed, remote_code).save_pretrained(folder)
        for file in safetensors_in(folder):  # safetensors ignores the umask
            shutil.copymode(folder / CONFIG, file)
        for file in code_files(base) if remote_code else ():
            shutil.copyfile(file, folder / file.name)
        (folder / SHAPES_FILE).write_text(json.dumps(asdict(shapes), indent=2) + "\n")
        return shapes


def _decoder_shapes(config: Any, device: str) -> Shapes:
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        raise UsageError(f"the base, a {config.model_type}, has no attention heads to gate")
    shapes = Shapes(
        num_attention_heads=heads,
        num_key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
    ).for_device(device)
    return evolve(shapes, hidden_size=shapes.num_attention_heads * shapes.head_dim)


def _shrunk(real: Any, shapes: Shapes) -> Any:
    config = copy.deepcopy(real)
    # A LoRA weight must lie upstream of each kind of layer, so each comes twice.
    kinds = 2 * list(dict.fromkeys(getattr(config, "layer_types", None) or ()))
    changes = {
        "hidden_size": shapes.hidden_size,
        "num_attention_heads": shapes.num_attention_heads,
        "num_key_value_heads": shapes.num_key_value_heads,
        "intermediate_size": _FEED_FORWARD,
        "num_hidden_layers": len(kinds) or 2,
        "layer_types": kinds or None,
        "vocab_size": TINY_VOCABULARY,
        "tie_word_embeddings": False,
    } | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    for name, value in changes.items():
        if hasattr(config, name):
            setattr(config, name, value)
    return config


def _build_decoder(config: Any, seed: int, remote_code: bool) -> Any:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, trust_remote_code=remote_code
        )
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"cannot make a tiny {config.model_type} to gate: {cause}") from error
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 2:
                embeds = isinstance(module, torch.nn.Embedding)
                parameter.data.copy_(draw_matrix(parameter.shape, generator, embeds=embeds))
    return model
