"""Score a whole split through a served model, and compare that with the native score."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import cattrs
from attrs import frozen

from harness.data.rows import COMPLETION
from harness.evaluation.metrics import CUT, DECIMALS, Prediction
from harness.evaluation.reference import Prompt
from harness.evaluation.text_metrics import BUILT_IN, load_metrics, with_metrics
from harness.identity.files import open_regular
from harness.receipts.results import Score
from harness.receipts.serving import Flipped
from harness.serving.model import NotGiven, ServedModel

_MOST_NAMED = 100


@frozen
class Question:
    """A test row in tokens, so that it can be scored without a tokenizer."""

    id: str
    prompt: Prompt
    start: list[int] | None
    """What decoding starts from. Plain text is not decoded."""
    parts: list[tuple[list[int], int]]
    """Each row of tokens that its perplexity is taken on, with where that begins."""
    label: str | None
    native: str | None
    """What the adapted-native model wrote."""


def read_questions(path: Path) -> list[Question]:
    with open_regular(path) as lines:
        return [cattrs.structure(json.loads(line), Question) for line in lines]


def answer_all(
    model: ServedModel, questions: Sequence[Question], limit: int, metrics: Iterable[str]
) -> list[Prediction]:
    """In the form of `evaluate`'s predictions."""
    rows: list[dict[str, Any]] = [
        {"id": one.id, "label": {COMPLETION: one.label}, "predicted": {COMPLETION: None}}
        for one in questions
    ]
    starts = [one.start for one in questions if one.start]
    if not (starts or model.shows_tokens):
        raise NotGiven("plain text has a perplexity alone, which this server cannot give")
    for row, written in zip(rows, model.generate(starts, limit), strict=bool(starts)):
        row["predicted"][COMPLETION] = written.text.strip() + CUT * (not written.stopped)
        row["cut_off"] = not written.stopped
    for row, one in zip(rows, questions, strict=True) if model.shows_tokens else ():
        row["tokens"] = sum(len(tokens) - start for tokens, start in one.parts)
        row["nll"] = round(sum(model.surprise(*part) for part in one.parts), DECIMALS)
    loaded = load_metrics(metrics)
    return with_metrics(loaded, rows, COMPLETION, base=False) if loaded else [*rows]


def find_flipped(rows: Sequence[Prediction], native: Sequence[str | None], head: str) -> Flipped:
    """A text that one side cut off agrees with any that goes on from it, unless that is right."""

    def agree(row: Prediction, was: str | None) -> bool:
        now, label = row["predicted"][head], row["label"][head]
        if now == was or "cut_off" not in row or label in (now, was):
            return now == was
        return any(
            cut.endswith(CUT) and other.startswith(cut.removesuffix(CUT))
            for cut, other in permutations((str(now), str(was)))
        )

    pairs = [(row, was) for row, was in zip(rows, native, strict=True) if not agree(row, was)]
    return Flipped(
        changed=len(pairs),
        gained=sum(row["predicted"][head] == row["label"][head] for row, _ in pairs),
        lost=sum(was == row["label"][head] for row, was in pairs),
        ids=[row["id"] for row, _ in pairs[:_MOST_NAMED]],
    )


def find_drops(native: Score, found: Score) -> dict[str, float]:
    """How far each figure fell. A user's own metric is left out: lower may be better there."""
    drops = {}
    if native.accuracy is not None:
        drops["accuracy"] = native.accuracy - (found.accuracy or 0)
    # Long answers never match exactly, so without this no export of theirs could fail.
    if native.perplexity and found.perplexity:
        drops["perplexity"] = 1 - native.perplexity / found.perplexity
    if native.cut_off is not None and found.cut_off is not None:
        drops["cut_off"] = (found.cut_off - native.cut_off) / (found.rows or 1)
    for name, metric in (found.metrics or {}).items():
        if name in BUILT_IN:
            drops[name] = (native.metrics or {})[name].mean - metric.mean
    return {name: round(drop, DECIMALS) for name, drop in drops.items()}


def too_far(drops: Mapping[str, float], max_drop: float) -> Iterator[str]:
    for name, drop in drops.items():
        if drop > max_drop:
            yield f"its {name} is worse by {drop:.1%}, and export.max_drop allows {max_drop:.1%}"
