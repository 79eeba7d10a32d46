"""All that evaluation knows of one way to score an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from attrs import field, frozen

from harness.adapters import InstalledAdapter
from harness.evaluation.config import Evaluate
from harness.evaluation.metrics import Prediction
from harness.evaluation.texts import Encoder
from harness.identity.note import Note


@frozen
class Adapted:
    """A model with its adapter installed, and how to run it."""

    model: Any
    installed: InstalledAdapter
    settings: Evaluate
    device: str


@frozen
class Predicted:
    rows: list[Prediction]
    logits: str
    """A digest of the numbers that the predictions came from."""
    truncated: int = 0
    unseen_labels: dict[str, int] = field(factory=dict)


class Predictor(Protocol):
    @property
    def graph_replays(self) -> int: ...

    def predict(self, examples: Sequence[Any], *, baseline: bool) -> Predicted:
        """With `baseline`, also as the model does without its delta."""


@frozen
class Scorer(ABC):
    classes: Mapping[str, Sequence[str]]
    """By head, in the order of its logits."""
    name: ClassVar[str]
    auto_class: ClassVar[str] = ""
    """Empty where the base is loaded as the pipeline loads it."""
    uses_output_layer: ClassVar[bool] = False

    @abstractmethod
    def predictor(self, adapted: Adapted, encoder: Encoder) -> Predictor: ...

    def config_changes(self, encoder: Encoder) -> dict[str, Any]:
        return {}

    def roles(self, model: Any, installed: InstalledAdapter) -> dict[str, list[str]]:
        """The modules of each head that has trained tensors of its own."""
        return {}

    def majority_labels(self, examples: Sequence[Any], note: Note) -> dict[str, str]:
        """By head, the constant answer that its score is compared with."""
        return {}
