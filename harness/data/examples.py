"""The rows of both tasks, and their JSON Lines form."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.errors import UsageError

Message = dict[str, str]
"""A `role` and its `content`, as chat templates take them."""

_ROWS_AT_ONCE = 1000
_line = json.JSONEncoder(ensure_ascii=False).encode
# For text and null, with its keys in order, this is the RFC 8785 form.
_canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@frozen
class Example:
    id: str
    text: str
    labels: dict[str, str | None]
    """By head; None where the label is missing."""


@frozen
class Exchange:
    id: str
    prompt: str | tuple[Message, ...]
    """Text, or the messages before the assistant's last one."""
    completion: str


def write_examples(path: Path, rows: Iterable[Example | Exchange]) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(_line(_as_written(row)) + "\n" for row in rows)


def _as_written(row: Example | Exchange) -> dict[str, Any]:
    if isinstance(row, Example):
        return {"id": row.id, "text": row.text, "labels": row.labels}
    return {"id": row.id, "prompt": row.prompt, "completion": row.completion}


def read_examples(path: Path) -> list[Any]:
    """The rows that `write_examples` wrote: all `Example`, or all `Exchange`."""
    rows: list[Any] = []
    with path.open("rb") as stream:
        for number, line in enumerate(stream, start=1):
            try:
                rows.append(_as_read(json.loads(line)))
                if type(rows[-1]) is not type(rows[0]):
                    raise TypeError("it is for another task than line 1")
            except (ValueError, TypeError) as error:
                raise UsageError(f"{path.name}, line {number}: not an example: {error}") from error
    return rows


def _as_read(fields: Any) -> Example | Exchange:
    if "prompt" not in fields:
        return Example(**fields)
    if isinstance(fields["prompt"], list):
        fields["prompt"] = tuple(fields["prompt"])
    return Exchange(**fields)


def digest_rows(rows: Iterable[Example | Exchange]) -> str:
    """`digest_value` of the list of rows, without ever holding its text."""
    digest, remaining, separator = hashlib.sha256(b"["), iter(rows), b""
    while some := [_with_sorted_keys(row) for row in islice(remaining, _ROWS_AT_ONCE)]:
        digest.update(separator + _canonical(some)[1:-1].encode())
        separator = b","
    digest.update(b"]")
    return digest.hexdigest()


def _with_sorted_keys(row: Example | Exchange) -> dict[str, Any]:
    if isinstance(row, Example):
        return {"id": row.id, "labels": _sorted(row.labels), "text": row.text}
    prompt = row.prompt if isinstance(row.prompt, str) else [_sorted(m) for m in row.prompt]
    return {"completion": row.completion, "id": row.id, "prompt": prompt}


def _sorted(values: dict[str, Any]) -> dict[str, Any]:
    return {key: values[key] for key in _in_utf16_order(tuple(values))}


@cache
def _in_utf16_order(keys: tuple[str, ...]) -> list[str]:
    return sorted(keys, key=lambda key: key.encode("utf-16-be"))


def count_labels(examples: Sequence[Example]) -> dict[str, Counter[str]]:
    heads = dict.fromkeys(head for example in examples for head in example.labels)
    return {
        head: Counter(label for row in examples if (label := row.labels.get(head)) is not None)
        for head in heads
    }


def class_names(examples: Sequence[Example]) -> dict[str, list[str]]:
    """Each head's classes, in the order of its logits."""
    return {head: sorted(counts) for head, counts in count_labels(examples).items()}


def majority_labels(examples: Sequence[Example]) -> dict[str, str]:
    """A head that has no label has no entry."""
    counted = count_labels(examples).items()
    return {head: max(sorted(found), key=found.__getitem__) for head, found in counted if found}
