"""The train, validation and test rows that params name, and what would distort their scores."""

import hashlib
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.config import Data
from harness.data.examples import Example, Exchange, count_labels
from harness.data.rows import read_exchanges, read_rows
from harness.data.unicode import unicode_splits
from harness.errors import UsageError

SPLITS = ("train", "validation", "test")
Splits = dict[str, list[Any]]
"""By name: all `Example`, or all `Exchange`. Validation is empty where there is none."""

_LABELS_NAMED = 10


def load_splits(data: Data, files: Mapping[str, Path]) -> Splits:
    """`files` has the path of each split that params give as a file."""
    splits: Splits = {name: [] for name in SPLITS}
    if "train" not in files:
        splits |= unicode_splits(data.labels)
    splits |= {name: _read(path, data) for name, path in files.items()}
    _hold_out(splits, test=_share(data.test), validation=_share(data.validation))
    for name in SPLITS:
        if getattr(data, name) is not None:
            _require_usable(name, splits, data)
    return splits


def _read(path: Path, data: Data) -> list[Any]:
    if data.task == "generate":
        return read_exchanges(path, data)
    named_by = "data.text and data.labels"
    return read_rows(path, data.text, data.labels, encoding=data.encoding, named_by=named_by)


def _share(setting: str | float | None) -> float:
    return setting if isinstance(setting, float) else 0.0


def _hold_out(splits: Splits, *, test: float, validation: float) -> None:
    """The two are taken from opposite ends, so that neither moves when the other's share does."""
    if test + validation >= 1:
        raise UsageError("data.test and data.validation together leave nothing to train on")
    if not test + validation:
        return
    rows, splits["train"] = splits["train"], []
    for row in rows:
        place = _place(row)
        name = "test" if place < test else "validation" if 1 - place <= validation else "train"
        splits[name].append(row)


def _place(row: Example | Exchange) -> float:
    """In [0, 1). From the hash's last bytes, as the built-in test split uses its first."""
    return int.from_bytes(hashlib.sha256(_question(row).encode()).digest()[-6:]) / 2**48


def _question(row: Example | Exchange) -> str:
    if isinstance(row, Example):
        return row.text
    return row.prompt if isinstance(row.prompt, str) else json.dumps(row.prompt, sort_keys=True)


def _require_usable(name: str, splits: Splits, data: Data) -> None:
    if not splits[name]:
        change = "smaller shares" if name == "train" else "a larger share, or a file"
        rows = sum(map(len, splits.values()))
        raise UsageError(f"none of the {rows:,} rows falls in the {name} split: give {change}")
    if data.task != "classify":
        return
    for head, counts in count_labels(splits[name]).items():
        if not counts:
            raise UsageError(f"data.labels: no {name} row has a label in {head!r}")
        if name == "train" and len(counts) == 1:
            raise UsageError(
                f"data.labels: the only label of {head!r} in the train rows is {min(counts)!r}, "
                "so there is nothing to learn (an empty cell is a missing label, not a class)"
            )


def count_unseen(train: Sequence[Example], held_out: Sequence[Example]) -> dict[str, Any]:
    """By head: the rows whose label no train row has, and the first few such labels."""
    known, unseen = count_labels(train), {}
    for head, counts in count_labels(held_out).items():
        labels = sorted(counts.keys() - known[head].keys())
        rows = sum(counts[label] for label in labels)
        unseen[head] = {"rows": rows, "labels": labels[:_LABELS_NAMED]}
    return unseen


def find_alike(names: Sequence[str]) -> list[list[str]]:
    """Classes that differ only as typing does. They stay apart, for `Ll` may not be `LL`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        quoted = len(name) > 2 and name[0] == name[-1] == '"'
        plain = unicodedata.normalize("NFKC", name[1:-1] if quoted else name).casefold().rstrip(".")
        groups.setdefault(" ".join(plain.split()), []).append(name)
    return [group for group in groups.values() if len(group) > 1][:_LABELS_NAMED]


def all_texts(rows: Sequence[Example | Exchange]) -> Iterator[str]:
    for row in rows:
        if isinstance(row, Example):
            yield row.text
            continue
        if isinstance(row.prompt, str):
            yield row.prompt
        else:
            yield from (message["content"] for message in row.prompt)
        yield row.completion
