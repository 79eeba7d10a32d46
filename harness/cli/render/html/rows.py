"""What a page shows of the predictions. Its size is bounded, however many there are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from harness.errors import printable_lines
from harness.evaluation.metrics import Prediction

MOST_CLASSES = 16
SHOWN = 10
MOST_FLIPPED = 300_000
_SAMPLES = 8
_CHARACTERS = 12_000_000
_SHORTEST, _LONGEST = 24, 2_000


@frozen
class Confusion:
    head: str
    classes: list[str]
    counts: list[list[int]]
    """By label, and then by prediction."""
    folded: int
    """How many rarer classes share the last row and column."""


@frozen
class Flips:
    was: str
    now: str
    total: int
    outcomes: Counter[str]
    heads: list[str]
    rows: list[list[str]]
    """Each is its outcome, head, id, label, and the two predictions."""
    longest: int | None
    """The length to which texts were cut, if any was."""


def confusion_of(rows: Sequence[Prediction], head: str) -> Confusion:
    pairs = Counter(
        (str(row["label"][head]), str(row["predicted"][head]))
        for row in rows
        if row["label"].get(head) is not None
    )
    sizes = Counter[str]()
    for (label, guess), count in pairs.items():
        sizes.update({label: count})
        sizes.update({guess: 0})
    room = MOST_CLASSES if len(sizes) <= MOST_CLASSES else MOST_CLASSES - 1
    named = {name: index for index, (name, _) in enumerate(sizes.most_common(room))}
    folded = len(sizes) - len(named)
    classes = [cut(name, 60) for name in named] + [f"{folded:,} others"] * bool(folded)
    counts = [[0] * len(classes) for _ in classes]
    for (label, guess), count in pairs.items():
        counts[named.get(label, -1)][named.get(guess, -1)] += count
    return Confusion(head, classes, counts, folded)


def samples_of(rows: Sequence[Prediction], head: str) -> list[list[str]]:
    """The first that are wrong, and the first that are right. Plain text has neither."""
    found: dict[str, list[list[str]]] = {"wrong": [], "right": []}
    for row in rows:
        if (label := row["label"].get(head)) is None:
            continue
        written = row["predicted"][head]
        outcome = "right" if written == label else "wrong"
        if len(found[outcome]) < _SAMPLES // 2:
            found[outcome].append([outcome, *map(cut, (row.get("id"), label, written))])
    return found["wrong"] + found["right"]


def flips_of(
    by_head: Mapping[str, Sequence[Mapping[str, Any]]], was: str, now: str, *, others: bool = True
) -> Flips:
    """`others` are the rows that went from one wrong answer to another."""
    found = [(_outcome(row), head, row) for head, rows in by_head.items() for row in rows]
    found = [one for one in found if others or one[0] != "still wrong"]
    found.sort(key=lambda one: ("lost", "gained", "still wrong").index(one[0]))
    texts = [
        [outcome, head, *(str(row[key]) for key in ("id", "label", "was", "now"))]
        for outcome, head, row in found[:MOST_FLIPPED]
    ]
    longest = min(max(_CHARACTERS // (3 * len(texts) or 1), _SHORTEST), _LONGEST)
    is_cut = any(len(text) > longest for row in texts for text in row[2:])
    rows = [[*row[:2], *(cut(text, longest) for text in row[2:])] for row in texts]
    outcomes = Counter(outcome for outcome, *_ in found)
    return Flips(was, now, len(found), outcomes, list(by_head), rows, longest if is_cut else None)


def _outcome(row: Mapping[str, Any]) -> str:
    if row["now"] == row["label"]:
        return "gained"
    return "lost" if row["was"] == row["label"] else "still wrong"


def cut(value: Any, most: int = _LONGEST) -> str:
    text = str(value)
    text = text if len(text) <= most else f"{text[: most - 1]}…"
    return text if text.isprintable() else printable_lines(text)
