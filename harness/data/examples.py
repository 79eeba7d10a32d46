"""Labelled examples, and their JSON Lines form."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from attrs import asdict, frozen

from harness.errors import UsageError
from harness.identity.canonical import digest_value


@frozen
class Example:
    id: str
    text: str
    labels: dict[str, str | None]
    """By head; None where the label is missing."""


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    lines = (json.dumps(asdict(example), ensure_ascii=False) + "\n" for example in examples)
    path.write_bytes("".join(lines).encode())


def read_examples(path: Path) -> list[Example]:
    examples = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            examples.append(Example(**json.loads(line)))
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path.name}, line {number}: not an example: {error}") from error
    return examples


def digest_rows(examples: Iterable[Example]) -> str:
    return digest_value([asdict(example) for example in examples])


def count_labels(examples: Sequence[Example]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {}
    for example in examples:
        for head, label in example.labels.items():
            counts.setdefault(head, Counter()).update([] if label is None else [label])
    return counts


def class_names(examples: Sequence[Example]) -> dict[str, list[str]]:
    """Each head's classes, in the order of its logits."""
    return {head: sorted(counts) for head, counts in count_labels(examples).items()}


def majority_labels(examples: Sequence[Example]) -> dict[str, str]:
    counted = count_labels(examples).items()
    return {head: max(sorted(counts), key=counts.__getitem__) for head, counts in counted}
