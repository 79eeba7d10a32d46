"""A PEFT LoRA adapter with heads: make it, save it, load it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from harness.identity.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from harness.models.classifier import HEADS_FILE, NOTE_FILE, Classifier, Heads


def add_lora(
    base: Any, classes: Mapping[str, int], *, rank: int, alpha: int, dropout: float = 0.0
) -> Classifier:
    """FP32 factors on every linear layer, and FP32 heads, drawn from torch's seeded generator."""
    import peft  # seconds of work, which a gate on a kernel alone has no use for

    linear = (name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear))
    targets = sorted({name.rpartition(".")[2] for name in linear})
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets)
    heads = Heads(base.config.hidden_size, classes).to(base.device)
    return Classifier(peft.get_peft_model(base, config), heads)


def trainable(model: Classifier) -> dict[str, torch.nn.Parameter]:
    return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def save_adapter(model: Classifier, folder: Path, note: Mapping[str, Any]) -> None:
    """A standard PEFT folder whose bytes depend on nothing but the adapter."""
    import peft

    folder.mkdir(parents=True, exist_ok=True)
    backbone: Any = model.backbone
    # PEFT would write the base's absolute path, and the targets in set order.
    config = backbone.peft_config["default"].to_dict()
    config |= {
        "base_model_name_or_path": None,
        "inference_mode": True,
        "target_modules": sorted(config["target_modules"]),
    }
    for name, values in ((ADAPTER_CONFIG, config), (NOTE_FILE, note)):
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
    factors = peft.get_peft_model_state_dict(backbone, save_embedding_layers=False)
    for name, tensors in ((ADAPTER_WEIGHTS, factors), (HEADS_FILE, model.heads.stored_tensors())):
        save_file(tensors, folder / name, metadata={"format": "pt"})


def load_adapter(base: Any, folder: Path, classes: Mapping[str, int]) -> Classifier:
    """With plain PEFT, as anyone else would load it."""
    import peft

    heads = Heads(base.config.hidden_size, classes).to(base.device)
    stored = load_file(folder / HEADS_FILE)
    heads.load_state_dict({name.removeprefix("heads."): value for name, value in stored.items()})
    return Classifier(peft.PeftModel.from_pretrained(base, folder), heads)
