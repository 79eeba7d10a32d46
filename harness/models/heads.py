"""Heads on chosen tokens of a backbone: linear ones, or a language model's own."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from harness.kernels.ops import lora
from harness.kernels.packing import Packing

PEFT_PREFIX = "base_model.model."
HEADS_FILE = "heads.safetensors"
PLACES_AT_ONCE = 1024
"""The FP32 logits of this many tokens take 1 GB at Qwen3.5's vocabulary."""


class Heads(nn.ModuleDict):
    """Always FP32, whatever the backbone's type."""

    def __init__(self, width: int, classes: Mapping[str, int]) -> None:
        super().__init__()
        # `add_module` refuses a name with a dot, or one like `type`, and a column may have either.
        self._modules.update({head: nn.Linear(width, count) for head, count in classes.items()})

    def forward(self, pooled: Tensor) -> dict[str, Tensor]:
        return {name: head(pooled.float()) for name, head in self.items()}

    def stored_tensors(self) -> dict[str, Tensor]:
        """Named as in HEADS_FILE."""
        return dict(self.state_dict(prefix="heads."))

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        for name, head in self.items():
            keys = {part: f"heads.{name}.{part}" for part in ("weight", "bias")}
            own = {part: stored[key] for part, key in keys.items() if key in stored}
            head.load_state_dict(own, assign=True)


class NextToken(nn.Module):
    """A language model's frozen output layer, as one head."""

    def __init__(self, name: str, layer: nn.Module) -> None:
        super().__init__()
        self.name, self.layer = name, layer

    def forward(self, hidden: Tensor) -> dict[str, Tensor]:
        return {self.name: lora.project_logits(self.layer, hidden)}


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, heads: Heads | NextToken) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = heads

    def forward(
        self, tokens: Tensor, places: Tensor, packing: Packing | None = None
    ) -> dict[str, Tensor]:
        return self.heads(self.hidden_at(tokens, places, packing))

    def hidden_at(self, tokens: Tensor, places: Tensor, packing: Packing | None = None) -> Tensor:
        # Every layer is causal and any padding is on the right, so no mask is needed.
        packed = {"position_ids": packing.positions, "packing": packing} if packing else {}
        output = self.backbone(input_ids=tokens, use_cache=False, **packed)
        return pick(output.last_hidden_state, places)


def pick(hidden: Tensor, places: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, places)


def last_places(tokens: Tensor, lengths: Tensor) -> Tensor:
    """Of each right-padded row's last real token."""
    return torch.arange(len(tokens), device=tokens.device) * tokens.shape[1] + lengths - 1
