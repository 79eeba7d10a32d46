"""A receipt's results as values: of the gates, of training, and of scoring.

Our stages build these and report `as_json()`. A user's stage may report anything under the same
keys, and an older receipt lacks some, so `read` refuses nothing: a field that is absent or of
another type is None if it may be, and empty otherwise. Nothing is lost by that, for a value that
was read gives back its JSON as it was stored.
"""

import functools
from collections.abc import Callable
from types import UnionType
from typing import Any, Self, TypeAlias, Union, get_args, get_origin

import cattrs
from attrs import field, fields, frozen, has

Unchecked: TypeAlias = Any
"""`float | Unchecked` is a number from our stages, and is read as it stands from any other."""
LaunchConfigs = dict[str, list[str]]
NONE_ALONE = (
    "the generic family runs transformers' own PyTorch code, unpacked: "
    "none of the model's kernels was gated alone"
)


@frozen(kw_only=True)
class Result:
    """A field whose default is None is left out of the JSON while it is None."""

    extra: dict[str, Any] = field(factory=dict)
    """Further keys of its JSON, such as a gate's own counts, or a task's chat template."""
    stored: dict[str, Any] | None = field(default=None, init=False, eq=False, repr=False)
    malformed: bool = field(default=False, init=False, repr=False)
    """It was read from something other than an object, so all its fields are empty."""

    @classmethod
    def read(cls, values: Any) -> Self:
        stored, known = _reader(dict)(values), cls._readers_by_key()
        result = cls(
            extra={key: item for key, item in stored.items() if key not in known},
            **{name: read(stored.get(key)) for key, (name, read) in known.items()},
        )
        # Neither is an argument of the class, so that `attrs.evolve` gives a value without them.
        object.__setattr__(result, "stored", stored)
        object.__setattr__(result, "malformed", stored is not values)
        return result

    def as_json(self) -> dict[str, Any]:
        if self.stored is not None:
            return self.stored
        return {
            key: _WRITER.unstructure(value)
            for key, one in self._fields_by_key().items()
            if (value := getattr(self, one.name)) is not None or one.default is not None
        } | self.extra

    @classmethod
    @functools.cache
    def _fields_by_key(cls) -> dict[str, Any]:
        own = fields(cls)[len(fields(Result)) :]
        return {one.metadata.get("key", one.name): one for one in own}

    @classmethod
    @functools.cache
    def _readers_by_key(cls) -> dict[str, tuple[str, Callable[[Any], Any]]]:
        return {key: (one.name, _reader(one.type)) for key, one in cls._fields_by_key().items()}


@frozen(kw_only=True)
class WorstFigure(Result):
    case: str
    tensor: str
    measure: str
    value: float | Unchecked
    bound: float | Unchecked
    at: str | None = None


@frozen(kw_only=True)
class GateResult(Result):
    status: str | Unchecked
    cases: int
    tensors: int
    launches: int | None = None
    triton: str | None = None
    cause: str | None = None
    worst: WorstFigure | None = None


@frozen(kw_only=True)
class GateResults(Result):
    gates: dict[str, GateResult]
    backends: dict[str, dict[str, list[str]]]
    """The precisions that passed, by kernel and back end."""
    launch_configs: LaunchConfigs
    failures: list[str]
    warnings: list[str]
    unchecked: list[str]
    shapes: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
    """The LoRA targets and the kind of optimiser that the model gates ran with."""

    @property
    def statuses(self) -> dict[str, str | Unchecked]:
        return {name: gate.status for name, gate in self.gates.items()}


@frozen(kw_only=True)
class KernelCalls(Result):
    backend: str
    calls: int
    fused_products: int | None = None


@frozen(kw_only=True)
class Segment(Result):
    """The steps of a training that ran on one runtime, with the same kernels."""

    first: int | Unchecked
    last: int | Unchecked
    runtime: dict[str, Any]
    plan: str | None
    gates: dict[str, str | Unchecked]
    """The id of each gate's receipt, by stage."""
    backends: dict[str, KernelCalls]
    launch_configs: LaunchConfigs


@frozen(kw_only=True)
class ValidationResults(Result):
    """What a training saw of the validation rows."""

    rows: str
    """Their digest."""
    chose: bool
    """Whether they decided which weights were kept."""
    best_step: int
    best_loss: float | Unchecked
    kept_step: int
    stopped_early: bool
    changed_at_resume: bool | None = None
    """The curve has other steps than an unbroken run's, as the rows or their schedule changed."""


@frozen(kw_only=True)
class TrainingResults(Result):
    backends: dict[str, KernelCalls]
    launch_configs: LaunchConfigs
    segments: list[Segment] | None = field(default=None, metadata={"key": "stretches"})
    repeatable: bool | None = None
    adapter: str | None
    base: dict[str, Any]
    family: str | None = None
    left_out: dict[str, int]
    format: dict[str, Any]
    truncated: int
    steps: int
    final_loss: float | Unchecked
    chain: str
    rows: int | None = None
    validation: ValidationResults | None = None


@frozen(kw_only=True)
class ClassScore(Result):
    rows: int
    """Those that have it as their label. With none, there is no recall."""
    precision: float | Unchecked | None = None
    """None if it was never predicted."""
    recall: float | Unchecked | None = None


@frozen(kw_only=True)
class MetricScore(Result):
    mean: float | Unchecked
    interval: list[float | Unchecked]
    base_mean: float | Unchecked | None = None


@frozen(kw_only=True)
class Score(Result):
    """Of one head. With a perplexity it is of completions, and `accuracy` is their exact match.

    Plain text has a perplexity alone.
    """

    rows: int
    correct: int | None = None
    accuracy: float | Unchecked | None = None
    interval: list[float | Unchecked] | None = None
    tokens: int | None = None
    perplexity: float | Unchecked | None = None
    base_perplexity: float | Unchecked | None = None
    macro_f1: float | Unchecked | None = None
    base_accuracy: float | Unchecked | None = None
    majority_label: str | Unchecked | None = None
    majority_accuracy: float | Unchecked | None = None
    classes: dict[str, ClassScore] | None = None
    cut_off: int | None = None
    """The generated texts that did not reach a stop token."""
    metrics: dict[str, MetricScore] | None = None
    identity: str | Unchecked | None = None
    label: str | Unchecked | None = None

    @property
    def has_accuracy(self) -> bool:
        """A user's stage may score a head by other figures alone."""
        return "accuracy" in self.as_json()

    def headlines(self, prefix: str) -> dict[str, Any]:
        means = {name: metric.mean for name, metric in (self.metrics or {}).items()}
        figures = {"accuracy": self.accuracy, "perplexity": self.perplexity} | means
        return {prefix + name: value for name, value in figures.items()}


@frozen(kw_only=True)
class SplitScores(Result):
    rows: str | Unchecked
    """Their digest."""
    logits: str
    unseen_labels: dict[str, int]
    truncated: int
    scores: dict[str, Score]
    predictions: str | None = None

    @property
    def heads(self) -> dict[str, Score]:
        """The scores that are objects. A user's stage may also report bare figures there."""
        return {head: score for head, score in self.scores.items() if not score.malformed}


@frozen(kw_only=True)
class Maker(Result):
    stage: str
    receipt: str


@frozen(kw_only=True)
class BaseName(Result):
    name: str | Unchecked
    revision: str | Unchecked | None = None


@frozen(kw_only=True)
class ScoreResults(SplitScores):
    """The test split's scores, and what computed them."""

    adapter: str | None
    base: dict[str, Any]
    family: str | None = None
    task: str
    arithmetic: str
    install: dict[str, Any]
    identities: dict[str, str | Unchecked]
    backends: dict[str, KernelCalls]
    graph_replays: int
    format: dict[str, Any] | None = None
    validation: SplitScores | None = None
    launch_configs: LaunchConfigs | None = None
    origin: Maker | str | None = None
    """The run that made the adapter, or "unknown"."""
    base_source: BaseName | None = None
    metric_sources: dict[str, Any] | None = None
    """The digest, and any version, of the code behind each metric that is not ours."""


@frozen(kw_only=True)
class PredictResults(Result):
    """Of rows that need no label. It has no `scores`, so no review takes it for a score."""

    rows: str
    """Their digest."""
    predicted_rows: int
    skipped_rows: int
    truncated: int
    cut_off: int
    output: str
    """The SHA-256 of the predictions, wherever they were written."""
    adapter: str
    base: dict[str, Any]
    family: str | None = None
    task: str
    arithmetic: str
    install: dict[str, Any]
    identities: dict[str, str | Unchecked]
    backends: dict[str, KernelCalls]
    format: dict[str, Any] | None = None
    origin: Maker | str | None = None
    base_source: BaseName | None = None


@frozen(kw_only=True)
class LmEvalResults(Result):
    adapter: str
    base: dict[str, Any]
    family: str | None = None
    base_source: BaseName
    prompting: dict[str, Any]
    arithmetic: str
    install: dict[str, Any]
    delta: dict[str, int]
    origin: Maker | str | None = None
    documents: dict[str, Any] | None = None
    answers: str | None = None
    metrics: dict[str, Any] | None = None


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """By hand, for cattrs would coerce, as "no" to True, or raise."""
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if kind is Any or (outer in (Union, UnionType) and Unchecked in inner):
        return lambda value: value
    if outer in (Union, UnionType):
        options = {dict if has(one) else get_origin(one) or one: _reader(one) for one in inner}
        return lambda value: options[type(value)](value) if type(value) in options else None
    if issubclass(outer, Result):
        return kind.read
    if not inner:
        return lambda value: value if type(value) is outer else outer()
    item, whole = _reader(inner[-1]), _reader(outer)
    if outer is dict:
        return lambda value: {key: item(one) for key, one in whole(value).items()}
    return lambda value: [*map(item, whole(value))]


_WRITER = cattrs.Converter()
_WRITER.register_unstructure_hook(Result, Result.as_json)
