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
        return _CONVERTER.structure(values, cls)

    def as_json(self) -> dict[str, Any]:
        return _CONVERTER.unstructure(self)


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
class TrainingResults(Result):
    backends: dict[str, KernelCalls]
    launch_configs: LaunchConfigs
    segments: list[Segment] | None = field(default=None, metadata={"key": "stretches"})
    repeatable: bool | None = None
    adapter: str | None
    base: dict[str, Any]
    left_out: dict[str, int]
    format: dict[str, Any]
    truncated: int
    steps: int
    final_loss: float | Unchecked
    chain: str


@frozen(kw_only=True)
class Score(Result):
    """Of one head. With a perplexity it is of completions, and `accuracy` is their exact match."""

    rows: int
    correct: int
    accuracy: float | Unchecked
    interval: list[float | Unchecked]
    tokens: int | None = None
    perplexity: float | Unchecked | None = None
    base_perplexity: float | Unchecked | None = None
    macro_f1: float | Unchecked | None = None
    base_accuracy: float | Unchecked | None = None
    majority_label: str | Unchecked | None = None
    majority_accuracy: float | Unchecked | None = None
    identity: str | Unchecked | None = None
    label: str | Unchecked | None = None

    @property
    def has_accuracy(self) -> bool:
        """A user's stage may score a head by other figures alone."""
        return "accuracy" in self.as_json()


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


@frozen(kw_only=True)
class LmEvalResults(Result):
    adapter: str
    base: dict[str, Any]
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
def _fields_by_key(kind: type[Result]) -> dict[str, Any]:
    own = fields(kind)[len(fields(Result)) :]
    return {one.metadata.get("key", one.name): one for one in own}


def _structure_result(value: Any, kind: Any) -> Result:
    stored, known = _structure_plain(value, dict), _fields_by_key(kind)
    result = kind(
        extra={key: item for key, item in stored.items() if key not in known},
        **{one.name: _CONVERTER.structure(stored.get(key), one.type) for key, one in known.items()},
    )
    # Neither is an argument of the class, so that `attrs.evolve` gives a value without them.
    object.__setattr__(result, "stored", stored)
    object.__setattr__(result, "malformed", stored is not value)
    return result


def _unstructure_result(result: Any) -> dict[str, Any]:
    if result.stored is not None:
        return result.stored
    return {
        key: _CONVERTER.unstructure(value)
        for key, one in _fields_by_key(result.__class__).items()
        if (value := getattr(result, one.name)) is not None or one.default is not None
    } | result.extra


def _structure_plain(value: Any, kind: type) -> Any:
    return value if type(value) is kind else kind()


def _structure_dict(value: Any, kind: Any) -> dict[str, Any]:
    items = _structure_plain(value, dict).items()
    return {key: _CONVERTER.structure(item, get_args(kind)[1]) for key, item in items}


def _structure_list(value: Any, kind: Any) -> list[Any]:
    return [_CONVERTER.structure(item, get_args(kind)[0]) for item in _structure_plain(value, list)]


def _structure_union(value: Any, kind: Any) -> Any:
    if Unchecked in get_args(kind):
        return value
    for option in get_args(kind):
        stored_as = dict if has(option) else get_origin(option) or option
        if value is not None and type(value) is stored_as:
            return _CONVERTER.structure(value, option)
    return None


def _is(*origins: Any) -> Callable[[Any], bool]:
    return lambda kind: get_origin(kind) in origins


# cattrs's own hooks would coerce, as "no" to True, or raise.
_CONVERTER = cattrs.Converter()
_CONVERTER.register_structure_hook(str, _structure_plain)
_CONVERTER.register_structure_hook(int, _structure_plain)
_CONVERTER.register_structure_hook_func(_is(Union, UnionType), _structure_union)
_CONVERTER.register_structure_hook_func(_is(dict), _structure_dict)
_CONVERTER.register_structure_hook_func(_is(list), _structure_list)
_CONVERTER.register_structure_hook(Result, _structure_result)
_CONVERTER.register_unstructure_hook(Result, _unstructure_result)
