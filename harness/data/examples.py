"""The examples of any task, and their JSON Lines form."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from attrs import asdict, frozen

from harness.errors import UsageError

Message = dict[str, str]
"""A `role` and its `content`, as chat templates take them."""

_ROWS_AT_ONCE = 1000
_line = json.JSONEncoder(ensure_ascii=False).encode
# For text and null, with its keys in order, this is the RFC 8785 form.
_canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@frozen
class Example:
    """One row of a user's file. Each task adds its own fields, which hold text."""

    id: str

    @property
    def question(self) -> str | tuple[Message, ...]:
        """What the model is given. It decides the split, and which rows count as the same."""
        raise NotImplementedError

    def texts(self) -> Iterator[str]:
        """All that will be tokenized."""
        raise NotImplementedError


ExampleT = TypeVar("ExampleT", bound=Example)


def write_examples(path: Path, rows: Iterable[Example]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(_line(asdict(row, recurse=False)) + "\n" for row in rows)


def read_examples(path: Path, kind: type[ExampleT]) -> list[ExampleT]:
    rows = []
    with path.open("rb") as stream:
        for number, line in enumerate(stream, start=1):
            try:
                rows.append(kind(**json.loads(line)))
            except (ValueError, TypeError) as error:
                raise UsageError(f"{path.name}, line {number}: not an example: {error}") from error
    return rows


def digest_rows(rows: Iterable[Example]) -> str:
    """`digest_value` of the list of rows, without ever holding its text."""
    digest, remaining, separator = hashlib.sha256(b"["), iter(rows), b""
    while some := [_sorted(asdict(row, recurse=False)) for row in islice(remaining, _ROWS_AT_ONCE)]:
        digest.update(separator + _canonical(some)[1:-1].encode())
        separator = b","
    digest.update(b"]")
    return digest.hexdigest()


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in _in_utf16_order(tuple(value))}
    return [_sorted(item) for item in value] if isinstance(value, tuple) else value


@cache
def _in_utf16_order(keys: tuple[str, ...]) -> list[str]:
    return sorted(keys, key=lambda key: key.encode("utf-16-be"))
