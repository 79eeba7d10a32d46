"""From params to an attrs class, and back. An unknown key or a wrong type is an error."""

import difflib
import types
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs

from harness.errors import UsageError

T = TypeVar("T")


class Invalid(ValueError):
    """A value that its section refuses; `key` is relative to that section."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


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
    except Invalid as error:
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
