"""Fit the drafter to a toy target, and save a PEFT-style adapter.

PEFT has no grouped layer, so this trains the factors itself and writes PEFT's format.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save as serialise
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from examples.drafter.model import VOCABULARY, GroupedLinear, make_base

RANK, ALPHA = 4, 8
TARGETS = ["qkv", "out_grouped", "out", "up", "down", "vocabulary"]
WHOLE = ["attention_norm", "mlp_norm", "norm", "markov", "confidence"]


def target_text(rows: int, seed: int) -> Tensor:
    """The stand-in target: a fixed next token, but chance after every fourth word of its list."""
    follows = torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(0))
    noise = torch.randint(VOCABULARY, (rows, 17), generator=torch.Generator().manual_seed(seed))
    text = noise.clone()
    for place in range(1, text.shape[1]):
        last = text[:, place - 1]
        text[:, place] = torch.where(last % 4 == 0, noise[:, place], follows[last])
    return text


class LowRank(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        groups = (layer.n_groups,) if isinstance(layer, GroupedLinear) else ()
        outputs = layer.out_features // (groups[0] if groups else 1)
        self.a = nn.Parameter(torch.randn(*groups, RANK, layer.in_features) * 0.1)
        self.b = nn.Parameter(torch.zeros(*groups, outputs, RANK))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.b @ self.a).view_as(weight) * (ALPHA / RANK)


def train(folder: Path, steps: int = 40) -> None:
    model = make_base().float().requires_grad_(False)
    trained: dict[str, Tensor] = {}
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in WHOLE:
            trained |= dict(module.requires_grad_().named_parameters(name))
        elif name.rpartition(".")[2] in TARGETS and isinstance(module, nn.Linear):
            delta = LowRank(module)
            parametrize.register_parametrization(module, "weight", delta)
            trained |= {f"{name}.lora_A.weight": delta.a, f"{name}.lora_B.weight": delta.b}
    optimizer = torch.optim.Adam(trained.values(), lr=0.02)
    for step in range(steps):
        text = target_text(32, seed=step + 1)
        logits, confidence = model(text[:, :-1])
        accepted = (logits.argmax(-1) == text[:, 1:]).float()
        loss = functional.cross_entropy(logits.mT, text[:, 1:])
        optimizer.zero_grad()
        (loss + functional.binary_cross_entropy_with_logits(confidence, accepted)).backward()
        optimizer.step()
    save(folder, trained)


def save(folder: Path, trained: dict[str, Tensor]) -> None:
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
    modules = {"target_modules": TARGETS, "modules_to_save": WHOLE}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | modules, indent=2))
    tensors = {f"base_model.model.{name}": tensor.detach() for name, tensor in trained.items()}
    (folder / "adapter_model.safetensors").write_bytes(serialise(tensors))
