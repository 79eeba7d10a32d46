"""All that evaluation knows of one way to score an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from attrs import field, frozen

from harness.adapters import InstalledAdapter
from harness.config import Data
from harness.evaluation.config import Evaluate
from harness.evaluation.metrics import Prediction
from harness.evaluation.reference import Reference
from harness.evaluation.source import BaseSource
from harness.identity.adapter import Note
from harness.models.fsdp import Shards
from harness.tasks.interface import Format

NO_LIMIT = 1 << 30


@frozen
class Job:
    base: Path
    adapter: Path
    tokenizer: Path
    examples: Sequence[Any]
    """Empty where nothing is scored."""
    settings: Evaluate
    device: str = "cpu"
    task: str = "classify"
    use: str = "torch"
    """The back end of the family's own kernels."""
    classes: Sequence[str] = ()
    """Names for the logits of an adapter that does not say what they stand for."""
    base_name: str | None = None
    round_base: bool = False
    remote_code: bool = False
    generic: bool = False
    """Whether the generic family was asked for. An adapter that was trained so asks for it."""
    format: Format | None = None
    """As the params have it. Without one, an adapter's own note says how to make tokens."""
    validation: Sequence[Any] = ()
    source: BaseSource | None = None
    chat_template: Path | None = None
    chat: bool | None = None
    """For an adapter with no note: whether to use a template. By default, if there is one."""
    data: Data | None = None
    """For such an adapter: the shape of its rows."""
    shards: Shards | None = None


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
    majority: dict[str, str] = field(factory=dict)
    """By head, the constant answer that its score is compared with."""


@frozen
class Scorer(ABC):
    classes: Mapping[str, Sequence[str]]
    """By head, in the order of its logits."""
    format: Format
    tokenizer_place: Path
    name: ClassVar[str]
    auto_class: ClassVar[str] = ""
    """Empty where the base is loaded as the pipeline loads it."""
    uses_output_layer: ClassVar[bool] = False

    @abstractmethod
    def predict(self, adapted: Adapted, examples: Sequence[Any], *, baseline: bool) -> Predicted:
        """With `baseline`, also as the model does without its delta."""

    @abstractmethod
    def infer(self, adapted: Adapted, examples: Sequence[Any], note: Note) -> Predicted:
        """What `predict` gives under `predicted`, for rows that need no label."""

    def reference(
        self, adapted: Adapted, examples: Sequence[Any], predictions: Sequence[Prediction]
    ) -> Reference:
        """What an export is compared with. It has no rows if this model has no export."""
        return Reference([], [], [])

    def describe_format(self, note: Note) -> dict[str, Any]:
        return note.format

    def config_changes(self) -> dict[str, Any]:
        return {}

    def roles(self, adapted: Adapted) -> dict[str, list[str]]:
        """The modules of each head that has trained tensors of its own."""
        return {}
