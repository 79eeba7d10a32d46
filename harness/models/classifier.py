"""Linear heads on the last real token of a backbone."""

from collections.abc import Mapping

import torch
from torch import nn

HEADS_FILE = "heads.safetensors"
NOTE_FILE = "harness.json"
"""Beside an adapter: the base that it was trained on, and each head's classes."""


class Heads(nn.ModuleDict):
    """Always FP32, whatever the backbone's type."""

    def __init__(self, width: int, classes: Mapping[str, int]) -> None:
        super().__init__({head: nn.Linear(width, count) for head, count in classes.items()})

    def forward(self, pooled: torch.Tensor) -> dict[str, torch.Tensor]:
        return {name: head(pooled.float()) for name, head in self.items()}

    def stored_tensors(self) -> dict[str, torch.Tensor]:
        """Named as in HEADS_FILE."""
        return dict(self.state_dict(prefix="heads."))


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, heads: Heads) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = heads

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> dict[str, torch.Tensor]:
        # Every layer is causal and the padding is on the right, so no mask is needed.
        hidden = self.backbone(input_ids=tokens, use_cache=False).last_hidden_state
        return self.heads(last_real_token(hidden, lengths))


def last_real_token(hidden: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return hidden[torch.arange(len(lengths), device=hidden.device), lengths - 1]
