"""From params to an attrs class, and back. An unknown key or a wrong type is an error."""

import difflib
import math
import types
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn

from harness.errors import UsageError

T = TypeVar("T")
UPGRADE = ": run `harness init --upgrade`"

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    types.NoneType: "null",
}
_ACCEPTED: dict[Any, tuple[type, ...]] = {kind: (kind,) for kind in _TYPE_NAMES}
_ACCEPTED[float] = (float, int)
_ONE_OR_MORE_NAMES = str | tuple[str, ...] | None


class Invalid(ValueError):
    """A value that its section refuses; `key` is relative to that section."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def must(holds: Callable[[Any], bool], rule: str) -> Callable[[Any, Any, Any], None]:
    """An attrs validator whose error names the param and its rule."""

    def validate(_: Any, attribute: Any, value: Any) -> None:
        if not holds(value):
            shown = list(value) if isinstance(value, tuple) else value
            raise Invalid(attribute.name, f"must be {rule}, found {shown!r}")

    return validate


POSITIVE = must(lambda value: 0 < value < math.inf, "above 0")
SEED = must(lambda value: 0 <= value < 2**32, "from 0 to 4294967295")
FRACTION = must(lambda value: 0 <= value < 1, "at least 0 and under 1")
DISTINCT = must(lambda value: 0 < len(value) == len(set(value)), "one or more distinct names")
NAMES = must(lambda value: len(value) == len(set(value)), "distinct names")
NOT_EMPTY = must(lambda value: value != "", "some text")


def structure(values: Mapping[str, Any], config_type: type[T], where: str = "bad params") -> T:
    """Build an attrs class from params, or name every key that is wrong, on one line."""
    try:
        return _structure(values, config_type)
    except cattrs.BaseValidationError as error:
        describe = partial(_describe, advice=upgrade_advice(config_type))
        found = (text.rpartition(" @ ") for text in cattrs.transform_error(error, "", describe))
        problems = (path + line for text, _, path in found for line in text.split("\n"))
        raise UsageError(f"{where}: {'; '.join(p.lstrip('.: ') for p in problems)}") from None


def upgrade_advice(config_type: type | None) -> str:
    """Only the entry of a bundled stage in dvc.yaml can be upgraded."""
    return UPGRADE if getattr(config_type, "__module__", "").startswith("harness.pipeline") else ""


def unstructure(config: object) -> dict[str, Any]:
    return _VALUES.unstructure(config)


def _describe(error: BaseException, _: Any, advice: str) -> str:
    """A line for each problem, to follow the path that cattrs gives."""
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        names, known = sorted(map(str, error.extra_fields)), attrs.fields_dict(error.cl)
        return "\n".join(f".{name}: unknown key ({_hint(name, known)})" for name in names)
    of_a_value = hasattr(error, "__notes__")  # or the class's own code has raised it
    if of_a_value and isinstance(error, KeyError):
        return f": missing, or not among the stage's params in dvc.yaml{advice}"
    if not (of_a_value or isinstance(error, ValueError | TypeError)):
        raise error
    key = f".{error.key}" if isinstance(error, Invalid) else ""
    return f"{key}: {error}".replace("\n", " ")


def _hint(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else f"known: {', '.join(known)}"


def _structure(value: Any, kind: Any) -> Any:
    if attrs.has(kind):
        if not isinstance(value, Mapping):
            raise TypeError(f"expected a section of keys, found {value!r}")
        return make_dict_structure_fn(attrs.resolve_types(kind), _SECTIONS)(value, kind)
    if kind == _ONE_OR_MORE_NAMES:
        kind = tuple[str, ...] if isinstance(value, list) else str | None
    _check_type(value, kind)
    if value is None or _is_union_of_plain_types(kind):
        return float(value) if type(value) is int and int not in get_args(kind) else value
    return _VALUES.structure(value, kind)


def _is_union_of_plain_types(kind: Any) -> bool:
    return isinstance(kind, types.UnionType) and all(part in _ACCEPTED for part in get_args(kind))


def _check_type(value: Any, kind: Any) -> None:
    """cattrs would coerce: `true` to 1, "no" to True, 1.5 to 1, text to a list of its letters."""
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


_VALUES = cattrs.Converter(unstruct_collection_overrides={tuple: list})
_SECTIONS = cattrs.Converter(forbid_extra_keys=True)
_SECTIONS.register_structure_hook_func(lambda _: True, _structure)
for _kind in (*_TYPE_NAMES, bytes, Enum, Path):  # cattrs's hooks for these would come first
    _SECTIONS.register_structure_hook(_kind, _structure)
