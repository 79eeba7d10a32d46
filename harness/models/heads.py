"""Heads on chosen tokens of a backbone: linear ones, or a language model's own."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from harness.data.rows import COMPLETION, MISSING, PLACES_AT_ONCE
from harness.kernels.binding import is_routed
from harness.kernels.ops import lora, loss
from harness.kernels.packing import Packing

PEFT_PREFIX = "base_model.model."
HEADS_FILE = "heads.safetensors"
_LOGIT_SCALES = ("lm_head_multiplier", "logit_scale", "logits_scaling")
_LOGIT_CAPS = ("final_logit_softcapping", "logits_soft_cap")


class Head(nn.Module):
    """From the hidden states of chosen tokens to logits, by the name of the head."""

    peft_task_type: str | None = None

    def loss(self, hidden: Tensor, labels: Mapping[str, Tensor], counts: Counter[str]) -> Tensor:
        """These tokens' share of the loss of a step, which has `counts` labels for each head."""
        return summed_loss(self(hidden), labels, counts)

    def stored_tensors(self) -> dict[str, Tensor]:
        """What it trains, named as in HEADS_FILE."""
        return {}


class Heads(nn.ModuleDict, Head):
    """Always FP32, whatever the backbone's type."""

    def __init__(self, width: int, classes: Mapping[str, int]) -> None:
        super().__init__()
        # `add_module` refuses a name with a dot, or one like `type`, and a column may have either.
        self._modules.update({head: nn.Linear(width, count) for head, count in classes.items()})

    @classmethod
    def on(cls, model: Any, classes: Mapping[str, int]) -> Self:
        return cls(model.config.hidden_size, classes).to(model.device)

    def forward(self, pooled: Tensor) -> dict[str, Tensor]:
        return {name: head(pooled.float()) for name, head in self.items()}

    def stored_tensors(self) -> dict[str, Tensor]:
        return dict(self.state_dict(prefix="heads."))

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        for name, head in self.items():
            keys = {part: f"heads.{name}.{part}" for part in ("weight", "bias")}
            own = {part: stored[key] for part, key in keys.items() if key in stored}
            head.load_state_dict(own, assign=True)


class NextToken(Head):
    """A language model's frozen output layer, as one head, with any scale and cap on its logits."""

    peft_task_type = "CAUSAL_LM"

    def __init__(self, layer: nn.Module, scale: float = 1.0, cap: float | None = None) -> None:
        super().__init__()
        self.layer, self.scale, self.cap = layer, scale, cap

    @classmethod
    def on(cls, model: Any) -> Self:
        """The `completion` gate fails for a model that reads these values in another way."""
        config = model.config.get_text_config()
        falcon, cohere, granite = (getattr(config, name, None) or 1.0 for name in _LOGIT_SCALES)
        cap = next(filter(None, (getattr(config, name, None) for name in _LOGIT_CAPS)), None)
        return cls(model.get_output_embeddings(), falcon * cohere / granite, cap)

    def forward(self, hidden: Tensor) -> dict[str, Tensor]:
        return {COMPLETION: self._logits(self._narrowed(hidden))}

    def loss(self, hidden: Tensor, labels: Mapping[str, Tensor], counts: Counter[str]) -> Tensor:
        given = (self._narrowed(hidden), labels[COMPLETION], counts[COMPLETION])
        if self.scale == 1 and not self.cap:
            return loss.output_loss(self.layer, *given)
        return loss.loss_of_logits(self._logits, *given)

    def _narrowed(self, hidden: Tensor) -> Tensor:
        """Mamba keeps its residual stream in FP32, and rounds it for the output layer."""
        weight = cast(Tensor, self.layer.weight)
        return hidden.to(weight.dtype) if weight.dtype == torch.bfloat16 else hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = lora.project_logits(self.layer, hidden)
        if self.scale != 1:
            logits = logits * self.scale
        return self.cap * (logits / self.cap).tanh() if self.cap else logits


class ModelWithHead(nn.Module):
    def __init__(
        self, backbone: nn.Module, heads: Head, places_at_once: int = PLACES_AT_ONCE
    ) -> None:
        super().__init__()
        self.places_at_once = places_at_once
        self.backbone = backbone
        self.heads = heads

    def forward(
        self, tokens: Tensor, places: Tensor, packing: Packing | None = None
    ) -> dict[str, Tensor]:
        return self.heads(self.hidden_at(tokens, places, packing))

    def hidden_at(self, tokens: Tensor, places: Tensor, packing: Packing | None = None) -> Tensor:
        return pick(self.hidden(tokens, packing), places)

    def hidden(self, tokens: Tensor, packing: Packing | None = None) -> Tensor:
        # Every layer is causal and any padding is on the right, so no mask is needed.
        if packing and not is_routed(self.backbone):  # the model's own code knows no packed rows
            return packing.by_rows(self._hidden, tokens)
        packed = {"position_ids": packing.positions, "packing": packing} if packing else {}
        return self._hidden(tokens, **packed)

    def _hidden(self, tokens: Tensor, **given: Any) -> Tensor:
        return self.backbone(input_ids=tokens, use_cache=False, **given).last_hidden_state


def summed_loss(
    logits: Mapping[str, Tensor], labels: Mapping[str, Tensor], counts: Counter[str]
) -> Tensor:
    """Each head is divided by its labels in the whole step, so the split cannot change the loss."""
    losses = [
        cross_entropy(logits[head], labels[head], ignore_index=MISSING, reduction="none").sum()
        / max(counts[head], 1)
        for head in logits
    ]
    return torch.stack(losses).sum()


def pick(hidden: Tensor, places: Tensor) -> Tensor:
    return hidden.flatten(0, 1).index_select(0, places)


def last_places(tokens: Tensor, lengths: Tensor) -> Tensor:
    """Of each right-padded row's last real token."""
    return torch.arange(len(tokens), device=tokens.device) * tokens.shape[1] + lengths - 1
