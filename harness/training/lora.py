"""A PEFT LoRA adapter with heads: make it, save it, load it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from harness.data.batches import COMPLETION
from harness.identity.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from harness.models.classifier import HEADS_FILE, NOTE_FILE, Classifier, Heads, NextToken
from harness.models.loading import Base

_PEFT_PREFIX = "base_model.model."


def add_lora(
    base: Base, classes: Mapping[str, int] | None, *, rank: int, alpha: int, dropout: float = 0.0
) -> Classifier:
    """FP32 factors on every linear layer of the backbone, drawn from torch's seeded generator.

    With `classes` it gets FP32 heads; without, it generates through the base's output layer.
    """
    import peft  # seconds of work, which a gate on a kernel alone has no use for
    from transformers.pytorch_utils import Conv1D

    backbone = base.backbone
    linear = {n: m for n, m in backbone.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)}
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=sorted({name.rpartition(".")[2] for name in linear}),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
    )
    heads = _make_heads(base, classes)
    model = Classifier(peft.get_peft_model(backbone, config), heads).eval()
    # The base's own dropout stays off, so that what trains is what is scored.
    for name, module in model.named_modules():
        if name.endswith("lora_dropout"):
            module.train()
    return model


def _make_heads(base: Base, classes: Mapping[str, int] | None) -> Heads | NextToken:
    if classes is None:
        return NextToken(COMPLETION, base.model.get_output_embeddings())
    return Heads(base.model.config.hidden_size, classes).to(base.model.device)


def trainable(model: Classifier) -> dict[str, torch.nn.Parameter]:
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def save_adapter(
    model: Classifier, folder: Path, note: Mapping[str, Any], hub: Mapping[str, str] | None = None
) -> None:
    """A standard PEFT folder whose bytes depend on nothing but the adapter.

    The keys go under the note's `root`. `hub` has PEFT's fields for a base's name and revision.
    """
    import peft

    folder.mkdir(parents=True, exist_ok=True)
    backbone: Any = model.backbone
    # PEFT would write the base's absolute path, and the targets in set order.
    config = backbone.peft_config["default"].to_dict()
    config |= {
        "base_model_name_or_path": None,
        "inference_mode": True,
        "target_modules": sorted(config["target_modules"]),
        "task_type": "CAUSAL_LM" if isinstance(model.heads, NextToken) else None,
        **(hub or {}),
    }
    for name, values in ((ADAPTER_CONFIG, config), (NOTE_FILE, note)):
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
    factors = peft.get_peft_model_state_dict(backbone, save_embedding_layers=False)
    prefix = _PEFT_PREFIX + note.get("root", "")
    files = {
        ADAPTER_WEIGHTS: {prefix + k.removeprefix(_PEFT_PREFIX): v for k, v in factors.items()}
    }
    if isinstance(model.heads, Heads):
        files[HEADS_FILE] = model.heads.stored_tensors()
    for name, tensors in files.items():
        # Copied, for in training they are views of one vector.
        own = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        save_file(own, folder / name, metadata={"format": "pt"})


def load_adapter(base: Base, folder: Path, classes: Mapping[str, int]) -> Classifier:
    """With plain PEFT, onto the whole language model, as anyone else would load it."""
    import peft

    heads = Heads(base.model.config.hidden_size, classes)
    heads.restore(load_file(folder / HEADS_FILE))
    peft.PeftModel.from_pretrained(base.model, folder)
    return Classifier(base.backbone, heads.to(base.model.device))
