"""params.yaml as frozen, typed values. An unknown key or a wrong type is an error."""

import difflib
import math
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs
from attrs import field, frozen

from harness.errors import UsageError

T = TypeVar("T")

TINY, TINY_VOCABULARY = "tiny", 2048
BUILT_IN_DATA = "unicode"
_BUILT_IN_LABELS = ("category", "bidirectional", "decomposition")

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16"]
Backend = Literal["torch", "fla"]
Kernel = Literal["gdn", "conv", "attention", "kda", "mamba3", "delta", "norm", "glu", "lora"]
Arithmetic = Literal["native", "peft", "merged"]
Task = Literal["classify", "generate"]
Preset = Literal["qwen3.5-9b", "qwen3.5-0.8b"]


class _Invalid(ValueError):
    """A value that its section refuses; `key` is relative to that section."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def _must(holds: Callable[[Any], bool], rule: str) -> Callable[[Any, Any, Any], None]:
    def validate(_: Any, attribute: Any, value: Any) -> None:
        if not holds(value):
            shown = list(value) if isinstance(value, tuple) else value
            raise _Invalid(attribute.name, f"must be {rule}, found {shown!r}")

    return validate


_POSITIVE = _must(lambda value: 0 < value < math.inf, "above 0")
_SEED = _must(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")
_FRACTION = _must(lambda value: 0 <= value < 1, "at least 0 and under 1")
_DISTINCT = _must(lambda value: 0 < len(value) == len(set(value)), "one or more distinct names")
_NAMES = _must(lambda value: len(value) == len(set(value)), "distinct names")
_NOT_EMPTY = _must(lambda value: value != "", "some text")
_SPLIT = _must(
    lambda value: value != "" and (not isinstance(value, float) or 0 < value < 1),
    "a file, or a share of the train file between 0 and 1",
)


@frozen
class Runtime:
    device: Device = "cpu"
    threads: int = field(default=2, validator=_POSITIVE)


@frozen
class Kernels:
    check: tuple[Kernel, ...] = field(default=(), validator=_NAMES)
    """Gated as well as those that the base uses."""
    backends: tuple[Backend, ...] = field(default=("torch", "fla"), validator=_DISTINCT)
    use: Backend = "torch"
    plan: str | None = field(default=None, validator=_NOT_EMPTY)

    def __attrs_post_init__(self) -> None:
        if self.use not in self.backends:
            raise _Invalid("use", f"{self.use!r} is not gated: add it to kernels.backends")


@frozen
class Data:
    task: Task = "classify"
    train: str = field(default=BUILT_IN_DATA, validator=_NOT_EMPTY)
    validation: str | float | None = field(default=None, validator=_SPLIT)
    test: str | float = field(default=BUILT_IN_DATA, validator=_SPLIT)
    encoding: str | None = None
    """Of a text file that is neither UTF-8 nor marked."""
    text: str = field(default="name", validator=_NOT_EMPTY)
    labels: tuple[str, ...] = field(default=_BUILT_IN_LABELS, validator=_DISTINCT)
    suffix: str = ""
    prompt: str = field(default="prompt", validator=_NOT_EMPTY)
    completion: str = field(default="completion", validator=_NOT_EMPTY)
    messages: str | None = field(default=None, validator=_NOT_EMPTY)
    chat: bool = False
    """Whether a prompt and its completion become a user's and an assistant's message."""
    chat_template: str | None = field(default=None, validator=_NOT_EMPTY)
    max_tokens: int = field(default=512, validator=_must(lambda value: value >= 4, "4 or more"))

    @property
    def is_chat(self) -> bool:
        return self.chat or self.messages is not None

    def __attrs_post_init__(self) -> None:
        if self.task == "classify" and self.is_chat:
            raise _Invalid("chat" if self.chat else "messages", "it is for data.task: generate")
        if self.task == "generate" and self.suffix:
            raise _Invalid("suffix", "it is for data.task: classify")
        if self.chat_template and not self.is_chat:
            raise _Invalid("chat_template", "it has no use without data.messages or data.chat")
        if (self.train == BUILT_IN_DATA) != (self.test == BUILT_IN_DATA):
            raise _Invalid("test", f"it is {BUILT_IN_DATA} if data.train is, and only then")
        if self.train == BUILT_IN_DATA:
            self._require_built_in_columns()

    def _require_built_in_columns(self) -> None:
        if self.task != "classify":
            raise _Invalid("task", "the built-in data is for classify: name a file in data.train")
        if self.text != "name":
            raise _Invalid("text", "the built-in data has its text in name")
        if not set(self.labels) <= set(_BUILT_IN_LABELS):
            raise _Invalid("labels", f"the built-in data has {', '.join(_BUILT_IN_LABELS)}")


@frozen
class TaskAlone:
    """What the gates read of `data`, so that other rows do not rerun them."""

    task: Task


@frozen
class Model:
    base: str = field(default=TINY, validator=_NOT_EMPTY)
    revision: str | None = field(default=None, validator=_NOT_EMPTY)
    """With one, `base` is a name on the hub."""
    remote_code: bool = False
    round_to_bf16: bool = False
    preset: Preset = "qwen3.5-9b"
    seed: int = field(default=0, validator=_SEED)

    def __attrs_post_init__(self) -> None:
        if self.base == TINY and self.revision:
            raise _Invalid("revision", "the tiny base has none: name a hub model in model.base")


@frozen
class Gate:
    seed: int = field(default=0, validator=_SEED)


@frozen
class Train:
    steps: int = field(default=150, validator=_POSITIVE)
    batch: int = field(default=32, validator=_POSITIVE)
    micro_batch: int = field(default=16, validator=_POSITIVE)
    lr: float = field(default=3e-3, validator=_must(lambda lr: 0 < lr <= 10, "above 0, up to 10"))
    warmup: float = field(default=0.1, validator=_FRACTION)
    rank: int = field(default=8, validator=_POSITIVE)
    alpha: int = field(default=16, validator=_POSITIVE)
    dropout: float = field(default=0.0, validator=_FRACTION)
    precision: Precision = "fp32"
    seed: int = field(default=0, validator=_SEED)
    ranks: int = field(default=1, validator=_POSITIVE)
    delta: Literal["peft", "fused"] = "peft"
    packing: bool = True
    gradient_checkpointing: bool = False
    checkpoint_every: int = field(default=50, validator=_POSITIVE)

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.precision != "bf16":
            raise _Invalid("delta", "the fused layer needs train.precision: bf16")
        if self.ranks > (parts := math.ceil(self.batch / self.micro_batch)):
            raise _Invalid("ranks", f"a step has only {parts} micro-batches to share out")

    def require_possible(self, runtime: Runtime) -> None:
        """Only the stage asks, for a frozen one keeps the settings of the GPU that it ran on."""
        if self.delta == "fused" and runtime.device == "cpu":
            raise _Invalid("train.delta", "this setting needs runtime.device: cuda")


@frozen
class Evaluate:
    batch: int = field(default=64, validator=_POSITIVE)
    arithmetic: Arithmetic = "native"
    delta: Literal["torch", "fused"] = "torch"
    graphs: bool = False
    extra_tokens: int = field(default=8, validator=_must(lambda value: value >= 0, "0 or more"))
    """How far greedy decoding goes on after it has left the completion."""

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.arithmetic != "native":
            raise _Invalid("delta", "the fused kernel computes the native arithmetic only")

    def require_possible(self, runtime: Runtime, data: Data) -> None:
        if self.graphs and data.task == "generate":
            raise _Invalid("evaluate.graphs", "it is for data.task: classify")
        if runtime.device == "cpu" and (self.graphs or self.delta == "fused"):
            key = "evaluate.graphs" if self.graphs else "evaluate.delta"
            raise _Invalid(key, "this setting needs runtime.device: cuda")


@frozen
class Params:
    """The whole file. A stage's own config holds only the sections that it reads."""

    runtime: Runtime = Runtime()
    kernels: Kernels = Kernels()
    data: Data = Data()
    model: Model = Model()
    parity: Gate = Gate()
    repeat: Gate = Gate()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()

    def __attrs_post_init__(self) -> None:
        if self.kernels.use == "fla" and self.runtime.device == "cpu":
            raise _Invalid("kernels.use", "on a CPU, fla is only interpreted: train with 'torch'")
        self.evaluate.require_possible(self.runtime, self.data)


def structure(values: Mapping[str, Any], config_type: type[T]) -> T:
    """Build an attrs class from params, or name every key that is wrong, on one line."""
    problems: list[str] = []
    config = _structure(values, config_type, "", problems)
    if problems:
        raise UsageError("bad params: " + "; ".join(problems))
    return config


def unstructure(config: object) -> dict[str, Any]:
    return _CONVERTER.unstructure(config)


_CONVERTER = cattrs.Converter(unstruct_collection_overrides={tuple: list})
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    types.NoneType: "null",
}
# cattrs would coerce: `true` to 1, "no" to True, 1.5 to 1, a string to a list of its letters.
_ACCEPTED: dict[Any, tuple[type, ...]] = {kind: (kind,) for kind in _TYPE_NAMES}
_ACCEPTED[float] = (float, int)


def _structure(value: Any, kind: Any, key: str, problems: list[str]) -> Any:
    if attrs.has(kind):
        return _structure_section(value, kind, key, problems)
    try:
        _check_type(value, kind)
        if value is None or _is_union_of_plain_types(kind):
            return float(value) if type(value) is int and int not in get_args(kind) else value
        return _CONVERTER.structure(value, kind)
    except (ValueError, TypeError, cattrs.BaseValidationError) as error:
        problems.append(f"{key}: {error}")
        return None


def _structure_section(value: Any, kind: Any, key: str, problems: list[str]) -> Any:
    if not isinstance(value, Mapping):
        problems.append(f"{key}: expected a section of keys, found {value!r}")
        return None
    prefix, problems_before = f"{key}." if key else "", len(problems)
    fields = attrs.fields_dict(attrs.resolve_types(kind))
    built = {}
    for name, item in value.items():
        if name in fields:
            built[name] = _structure(item, fields[name].type, prefix + name, problems)
        else:
            close = difflib.get_close_matches(str(name), fields, n=1)
            hint = f"did you mean {close[0]}?" if close else f"known: {', '.join(fields)}"
            problems.append(f"{prefix}{name}: unknown key ({hint})")
    for name, attribute in fields.items():
        if name not in value and attribute.default is attrs.NOTHING:
            problems.append(f"{prefix}{name}: missing, or not among the stage's params in dvc.yaml")
    if len(problems) > problems_before:
        return None
    try:
        return kind(**built)
    except _Invalid as error:
        problems.append(f"{prefix}{error.key}: {error}")
    except ValueError as error:
        problems.append(f"{key or kind.__name__}: {error}")
    return None


def _is_union_of_plain_types(kind: Any) -> bool:
    return isinstance(kind, types.UnionType) and all(part in _ACCEPTED for part in get_args(kind))


def _check_type(value: Any, kind: Any) -> None:
    kind = types.NoneType if kind is None else kind
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _ACCEPTED and type(value) not in _ACCEPTED[kind]:
        raise TypeError(f"expected {_TYPE_NAMES[kind]}, found {value!r}")
    if origin is Literal and not any(value == a and type(value) is type(a) for a in arguments):
        raise TypeError(f"expected {' or '.join(map(repr, arguments))}, found {value!r}")
    if _is_union_of_plain_types(kind):
        if not any(type(value) in _ACCEPTED[option] for option in arguments):
            names = " or ".join(_TYPE_NAMES[option] for option in arguments)
            raise TypeError(f"expected {names}, found {value!r}")
    elif origin in (tuple, list):
        if not isinstance(value, list):
            raise TypeError(f"expected a list, found {value!r}")
        if origin is list or arguments[-1] is Ellipsis:
            for item in value:
                _check_type(item, arguments[0])
    elif len(arguments) == 2 and arguments[1] is types.NoneType and value is not None:
        _check_type(value, arguments[0])
