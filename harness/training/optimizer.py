"""AdamW over all the trained tensors at once, and its learning rate at each step."""

import math
from collections.abc import Mapping

import torch
from attrs import frozen
from torch import Tensor

from harness.kernels.portable.mode import is_portable
from harness.models.heads import ModelWithHead
from harness.training.config import Schedule, Train
from harness.training.lora import trainable


class Optimizer:
    """The trained tensors become views of one vector, `weights`."""

    def __init__(
        self,
        model: ModelWithHead,
        lr: float,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
    ) -> None:
        self.lr, self.weight_decay, self.max_grad_norm = lr, weight_decay, max_grad_norm
        tensors = trainable(model)
        self.weights = torch.nn.utils.parameters_to_vector(tensors.values()).detach()
        torch.nn.utils.vector_to_parameters(self.weights, tensors.values())
        # As in transformers' Trainer, a bias does not decay. AdamW would decay the whole vector.
        self.decayed = [t.detach() for name, t in tensors.items() if not name.endswith(".bias")]
        self._adamw = torch.optim.AdamW([self.weights], weight_decay=0.0, fused=True)

    def step(self, gradient: Tensor) -> Tensor:
        """Gives the gradient's norm before clipping."""
        norm = gradient.norm()
        if self.max_grad_norm is not None:
            gradient = gradient * (self.max_grad_norm / norm).clamp(max=1)
        if self.weight_decay:
            torch._foreach_mul_(self.decayed, 1 - self.lr * self.weight_decay)
        self.weights.grad, self._adamw.param_groups[0]["lr"] = gradient, self.lr
        self._adamw.step()
        return norm

    def state(self) -> dict[str, Tensor]:
        """The vector of `weights`, and AdamW's state by its own names."""
        return {"weights": self.weights, **self._adamw.state[self.weights]}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        own = {name: tensor.to(self.weights.device, copy=True) for name, tensor in state.items()}
        self.weights.copy_(own.pop("weights"))
        self._adamw.state[self.weights] = own


@frozen
class Rates:
    schedule: Schedule
    peak: float
    warmup_steps: int
    steps: int

    @classmethod
    def of(cls, config: Train, rows: int) -> "Rates":
        steps = config.steps_in_run(rows)
        return cls(config.schedule, config.lr, round(config.warmup * steps), steps)


def learning_rate(number: int, rates: Rates) -> float:
    """As transformers' schedules, but the warm-up is one step ahead, so no step has a rate of 0."""
    if number <= rates.warmup_steps:
        return rates.peak * number / rates.warmup_steps
    left, span = rates.steps + 1 - number, rates.steps - rates.warmup_steps
    match rates.schedule:
        case "linear":
            return rates.peak * left / span
        case "cosine":
            return rates.peak * (1 - _cosine(math.pi * left / span)) / 2
        case "constant":
            return rates.peak


def _cosine(angle: float) -> float:
    """libm's differs between systems."""
    return (
        float(torch.tensor(angle, dtype=torch.float64).cos()) if is_portable() else math.cos(angle)
    )
