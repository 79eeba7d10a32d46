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

TINY_VOCABULARY = 2048

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16"]
Backend = Literal["torch", "fla"]
Kernel = Literal["gdn", "conv", "attention", "kda", "mamba3", "delta"]
Arithmetic = Literal["native", "peft", "merged"]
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


_IN_USE: tuple[Kernel, ...] = ("gdn", "conv", "attention", "delta")


@frozen
class Runtime:
    device: Device = "cpu"
    threads: int = field(default=2, validator=_POSITIVE)


@frozen
class Kernels:
    check: tuple[Kernel, ...] = field(default=_IN_USE, validator=_DISTINCT)
    backends: tuple[Backend, ...] = field(default=("torch", "fla"), validator=_DISTINCT)
    use: Backend = "torch"

    def __attrs_post_init__(self) -> None:
        if self.use not in self.backends:
            raise _Invalid("use", f"{self.use!r} is not gated: add it to kernels.backends")


@frozen
class Data:
    task: Literal["classify"] = "classify"
    train: Literal["unicode"] = "unicode"
    validation: None = None
    test: Literal["unicode"] = "unicode"
    text: Literal["name"] = "name"
    labels: tuple[Literal["category", "bidirectional", "decomposition"], ...] = field(
        default=("category", "bidirectional", "decomposition"), validator=_DISTINCT
    )


@frozen
class Model:
    base: Literal["tiny"] = "tiny"
    preset: Preset = "qwen3.5-9b"
    seed: int = field(default=0, validator=_SEED)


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
    ranks: int = field(default=1, validator=_must(lambda value: value == 1, "1"))


@frozen
class Evaluate:
    batch: int = field(default=64, validator=_POSITIVE)
    arithmetic: Arithmetic = "native"
    delta: Literal["torch", "fused"] = "torch"
    graphs: bool = False

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.arithmetic != "native":
            raise _Invalid("delta", "the fused kernel computes the native arithmetic only")

    def require_possible(self, runtime: Runtime) -> None:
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
        if ungated := [name for name in _IN_USE if name not in self.kernels.check]:
            raise _Invalid("kernels.check", f"the pipeline uses {', '.join(ungated)} too")
        self.evaluate.require_possible(self.runtime)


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
        return None if value is None else _CONVERTER.structure(value, kind)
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


def _check_type(value: Any, kind: Any) -> None:
    kind = types.NoneType if kind is None else kind
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _ACCEPTED and type(value) not in _ACCEPTED[kind]:
        raise TypeError(f"expected {_TYPE_NAMES[kind]}, found {value!r}")
    if origin is Literal and not any(value == a and type(value) is type(a) for a in arguments):
        raise TypeError(f"expected {' or '.join(map(repr, arguments))}, found {value!r}")
    if origin in (tuple, list):
        if not isinstance(value, list):
            raise TypeError(f"expected a list, found {value!r}")
        if origin is list or arguments[-1] is Ellipsis:
            for item in value:
                _check_type(item, arguments[0])
    elif len(arguments) == 2 and arguments[1] is types.NoneType and value is not None:
        _check_type(value, arguments[0])
