"""The digest of a value: SHA-256 over its RFC 8785 form."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import rfc8785

from harness.errors import UsageError

_FIRST_INEXACT_INTEGER = 2**53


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


def same_value(first: Any, second: Any) -> bool:
    """Equality as JSON sees it; Python's `==` takes `true` for 1."""
    return canonical_bytes(first) == canonical_bytes(second)
