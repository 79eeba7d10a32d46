"""The digest of a value: SHA-256 over its RFC 8785 form."""

import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import orjson
import rfc8785

from harness.errors import UsageError

_FIRST_INEXACT_INTEGER = 2**53
_FOUR_BYTE_LEADS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4")
"""In UTF-8, these start the characters that take two units of UTF-16."""


def jsonable(value: Any) -> Any:
    """Plain JSON values, with the numbers that RFC 8785 cannot hold written as strings."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < _FIRST_INEXACT_INTEGER else str(value)
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, Mapping):
        plain = {str(key): jsonable(item) for key, item in value.items()}
        if len(plain) != len(value):
            raise UsageError(f"two of the keys {list(value)!r} are the same as text")
        return plain
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if getattr(value, "ndim", None) == 0:  # a NumPy or torch scalar
        return jsonable(value.item())
    raise UsageError(f"a {type(value).__name__} cannot go into a receipt: give a JSON value")


def canonical_bytes(value: Any) -> bytes:
    try:
        return rfc8785.dumps(jsonable(value))
    except (rfc8785.CanonicalizationError, UnicodeError) as error:
        raise UsageError(f"a value has no canonical JSON form: {error}") from error


def digest_value(value: Any) -> str:
    return hashlib.sha256(canonical_bytes(value)).hexdigest()


def digest_parsed(value: Any) -> str:
    """`digest_value` for what `json.loads` gave, many times faster: an audit reads thousands.

    orjson writes strings and small integers as RFC 8785 does, and is given every other number
    ready spelled. It sorts keys by code point, which is the order of UTF-16 while each character
    takes one unit.
    """
    try:
        text = orjson.dumps(_with_numbers_spelled(value), option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # as for a lone surrogate
        return digest_value(value)
    if any(lead in text for lead in _FOUR_BYTE_LEADS):
        return digest_value(value)
    return hashlib.sha256(text).hexdigest()


def _with_numbers_spelled(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        spelled = value.copy()
        for key, item in value.items():
            if type(item) is not str:
                spelled[key] = _with_numbers_spelled(item)
        return spelled
    if kind is list:
        return [item if type(item) is str else _with_numbers_spelled(item) for item in value]
    if kind is int and abs(value) < _FIRST_INEXACT_INTEGER:
        return value
    if kind is float:
        return _spell_float(value)
    return value if value is None or kind is bool else orjson.Fragment(canonical_bytes(value))


@functools.lru_cache(maxsize=1 << 12)
def _spell_float(number: float) -> orjson.Fragment:
    """0.0 and -0.0 share an entry, and a spelling."""
    return orjson.Fragment(canonical_bytes(number))


def same_value(first: Any, second: Any) -> bool:
    """Equality as JSON sees it; Python's `==` takes `true` for 1."""
    if isinstance(first, str) and isinstance(second, str):
        return first == second
    return canonical_bytes(first) == canonical_bytes(second)
