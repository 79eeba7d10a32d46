"""The digest of a value: SHA-256 over its RFC 8785 form."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import rfc8785

from harness.errors import UsageError

_FIRST_INEXACT_INTEGER = 2**53
_FLOAT_OR_LONG = re.compile(r"-?\d+[.e][\d.e+-]+|-?\d{16,}|NaN|-?Infinity")
_BEYOND_ONE_UNIT = re.compile("[\ud800-\udfff\U00010000-\U0010ffff]")
_ESCAPE = re.compile(r"\\.")
_COMPACT = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, check_circular=False
)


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
    """`digest_value` for what `json.loads` gave, several times faster: an audit reads thousands.

    The json module writes RFC 8785, but for its spelling of numbers and, beyond the characters
    that UTF-16 holds in one unit, its order of keys.
    """
    text = _COMPACT.encode(value)
    if not text.isascii() and _BEYOND_ONE_UNIT.search(text):
        return digest_value(value)
    # The text is split on its quotes, so those inside a string go into hiding.
    pieces = (_ESCAPE.sub(_hide_quote, text) if "\\" in text else text).split('"')
    pieces[::2] = _FLOAT_OR_LONG.sub(_respell, '"'.join(pieces[::2])).split('"')
    return hashlib.sha256('"'.join(pieces).replace("\0", '"').encode()).hexdigest()


def _hide_quote(escape: re.Match[str]) -> str:
    return escape[0].replace('"', "\0")


def _respell(number: re.Match[str]) -> str:
    text = number[0]
    if "." in text and "e" not in text and not text.endswith(".0"):
        return text
    # A number that becomes a string must not add quotes to the text that is split on them.
    return canonical_bytes(json.loads(text)).decode().replace('"', "\0")


def same_value(first: Any, second: Any) -> bool:
    """Equality as JSON sees it; Python's `==` takes `true` for 1."""
    if isinstance(first, str) and isinstance(second, str):
        return first == second
    return canonical_bytes(first) == canonical_bytes(second)
