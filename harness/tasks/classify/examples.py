"""Texts with a label for each head, and the counts of those labels."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.data.examples import Example
from harness.data.reading import Cells, filled_cell, read_file, text_cell

_LABELS_NAMED = 10


@frozen
class LabelledText(Example):
    text: str
    labels: dict[str, str | None]
    """By head; None where the label is missing."""

    @property
    def question(self) -> str:
        return self.text

    def texts(self) -> Iterator[str]:
        yield self.text


def read_labelled(
    path: Path,
    text: str,
    labels: Sequence[str],
    *,
    encoding: str | None = None,
    named_by: str = "--text and --label",
) -> list[LabelledText]:
    """`text` and `labels` name columns."""

    def example(name: str, cells: Cells) -> LabelledText:
        return LabelledText(
            name, filled_cell(cells, text), {head: _label(cells, head) for head in labels}
        )

    return read_file(path, (text, *labels), example, encoding, named_by)


def _label(cells: Cells, name: str) -> str | None:
    return sys.intern(text_cell(cells, name).strip()) or None


def count_labels(examples: Sequence[LabelledText]) -> dict[str, Counter[str]]:
    heads = dict.fromkeys(head for example in examples for head in example.labels)
    return {
        head: Counter(label for row in examples if (label := row.labels.get(head)) is not None)
        for head in heads
    }


def class_names(examples: Sequence[LabelledText]) -> dict[str, list[str]]:
    """Each head's classes, in the order of its logits."""
    return {head: sorted(counts) for head, counts in count_labels(examples).items()}


def majority_labels(examples: Sequence[LabelledText]) -> dict[str, str]:
    """A head that has no label has no entry."""
    counted = count_labels(examples).items()
    return {head: max(sorted(found), key=found.__getitem__) for head, found in counted if found}


def count_unseen(train: Sequence[LabelledText], held_out: Sequence[LabelledText]) -> dict[str, Any]:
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
