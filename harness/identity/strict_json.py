"""JSON from a file that nobody vouches for."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.identity.files import read_limited

MAX_DEPTH = 64


def read_object(path: Path) -> dict[str, Any]:
    return load_object(read_limited(path), path)


def load_object(content: bytes, origin: object, *, list_key: str | None = None) -> dict[str, Any]:
    """A BOM, UTF-16 and any white space are accepted; a repeated key or deep nesting is not.

    With a `list_key`, a list is accepted too, and goes under that key.
    """
    too_deep = UsageError(f"{origin} is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(content, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise UsageError(f"{origin} {_diagnose(content, error)}") from error
    if isinstance(value, list) and list_key is not None:
        value = {list_key: value}
    if not isinstance(value, dict):
        raise UsageError(f"{origin} is not a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return value
    raise too_deep


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {key!r}")
    return mapping


def _diagnose(content: bytes, error: ValueError) -> str:
    if content.startswith(b"<<<<<<<") or b"\n<<<<<<<" in content:
        return "has merge-conflict marks: take one side whole, or run its stage again"
    if not content.strip():
        return "is empty"
    if isinstance(error, json.JSONDecodeError) and (
        error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
    ):
        return f"is truncated: it ends at line {error.lineno}"
    return f"is not valid JSON: {error}"
