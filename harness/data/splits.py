"""The train, validation and test rows that params name."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from harness.config import Data
from harness.data.examples import Example
from harness.errors import UsageError

SPLITS = ("train", "validation", "test")
Splits = dict[str, list[Any]]
"""One task's examples, by split. Validation is empty where there is none."""


def make_splits(data: Data, given: Mapping[str, list[Any]]) -> Splits:
    """`given` has the rows of each split that is not a share of the train split."""
    splits: Splits = {name: given.get(name, []) for name in SPLITS}
    _hold_out(splits, test=_share(data.test), validation=_share(data.validation))
    for name in SPLITS:
        if getattr(data, name) is not None and not splits[name]:
            change = "smaller shares" if name == "train" else "a larger share, or a file"
            rows = sum(map(len, splits.values()))
            raise UsageError(f"none of the {rows:,} rows falls in the {name} split: give {change}")
    return splits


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


def _place(row: Example) -> float:
    """In [0, 1). From the hash's last bytes, as the built-in test split uses its first."""
    asked = row.question
    text = asked if isinstance(asked, str) else json.dumps(asked, sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[-6:]) / 2**48
