"""Build a proxy model from a base's config, with weights that depend on a seed alone."""

import copy
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.config import TINY_VOCABULARY
from harness.errors import UsageError, one_line
from harness.identity.base import CONFIG
from harness.identity.weights import safetensors_in
from harness.models.shapes import SHAPES_FILE, Experts, Shapes

FEED_FORWARD, EXPERT_WIDTH = 512, 128
WINDOW = 48
"""Shorter than the gates' rows, whatever the base's is."""


def common_settings(shapes: Shapes, kinds: list[str]) -> dict[str, Any]:
    """`kinds` are the proxy's layers, or none if the model has one kind only."""
    return {
        "hidden_size": shapes.hidden_size,
        "num_attention_heads": shapes.num_attention_heads,
        "num_key_value_heads": shapes.num_key_value_heads,
        "intermediate_size": FEED_FORWARD,
        "num_hidden_layers": len(kinds) or 2,
        "layer_types": kinds or None,
        "vocab_size": TINY_VOCABULARY,
        "tie_word_embeddings": False,
    } | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)


def fewer_experts(experts: Experts, groups: int = 1) -> int:
    """Enough to choose from. The kernels' own gates run at the real count."""
    return min(experts.count, 2 * experts.top_k * groups)


def changed(config: Any, settings: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    for name, value in settings.items():
        setattr(config, name, value)
    return config


def build_proxy(config: Any, seed: int, *, remote_code: bool) -> Any:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(()):
            torch.default_generator.manual_seed(seed)  # for the weights that are left as they are
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, trust_remote_code=remote_code
            )
    except Exception as error:  # a config's validators raise types of their own
        cause = one_line(error)[:200]
        raise UsageError(f"cannot make a tiny {config.model_type} to gate: {cause}") from error
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, tensor in tensors:
            if (drawn := _draw(module, name, tensor, generator)) is not None:
                tensor.data.copy_(drawn)
    return model


def save_proxy(model: Any, shapes: Shapes, folder: Path) -> None:
    model.save_pretrained(folder)
    for file in safetensors_in(folder):  # safetensors ignores the umask
        shutil.copymode(folder / CONFIG, file)
    (folder / SHAPES_FILE).write_text(json.dumps(shapes.as_json(), indent=2) + "\n")


def draw_matrix(shape: torch.Size, generator: torch.Generator, *, embeds: bool = False) -> Tensor:
    # Where the layers' outputs drown the embedding, each layer multiplies the last one's rounding.
    deviation = 0.2 if embeds else 0.32 / math.sqrt(shape[-1])
    return deviation * torch.randn(shape, generator=generator)


def draw_decay(name: str, uniform: Tensor) -> Tensor:
    """`A_log` or `dt_bias`. Steps are from 0.001 to 0.1, so that a state outlives a chunk."""
    if name.endswith("A_log"):
        return (1 + 15 * uniform).log()
    return (0.001 * 100**uniform).expm1().log()


def _draw(module: Any, name: str, tensor: Tensor, generator: torch.Generator) -> Tensor | None:
    def uniform() -> Tensor:
        return torch.rand(tensor.shape, generator=generator)

    if name in ("A_log", "dt_bias"):
        return draw_decay(name, uniform())
    if isinstance(module, torch.nn.Conv1d):
        return uniform() - 0.5
    if name in ("D", "e_score_correction_bias"):  # a large skip would drown Mamba's scan
        return 0.1 * uniform()
    if isinstance(tensor, torch.nn.Parameter) and tensor.ndim in (2, 3):
        return draw_matrix(tensor.shape, generator, embeds=isinstance(module, torch.nn.Embedding))
    return None
