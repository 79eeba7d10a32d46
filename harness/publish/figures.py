"""The figures that a card, a BOM and a policy speak of. All come from the receipts."""

from collections.abc import Iterator
from typing import Any

from attrs import frozen

from harness.evaluation.text_metrics import is_number
from harness.publish.evidence import Evidence
from harness.receipts.receipt import Receipt
from harness.receipts.results import Score
from harness.review import scores
from harness.review.scores import is_of_answers


@frozen
class Figure:
    split: str
    rows: str
    """Their digest."""
    head: str
    name: str
    """As in metrics.json, where the exact match of answers is their `accuracy` too."""
    title: str
    value: float
    interval: tuple[float, float] | None
    without_delta: float | None
    count: int


def figures_of(receipt: Receipt) -> list[Figure]:
    return [
        Figure(
            split=prefix.removesuffix(".") or "test",
            rows=str(split.rows),
            head=head,
            name=name,
            title="exact match" if name == "accuracy" and is_of_answers(score) else name,
            value=value,
            interval=(ends[0], ends[1]) if len(ends) == 2 and all(map(is_number, ends)) else None,
            without_delta=base if is_number(base) else None,
            count=score.rows,
        )
        for prefix, split in scores.splits(receipt).items()
        for head, score in sorted(split.heads.items())
        for name, value, ends, base in _measured(score)
        if is_number(value)
    ]


def _measured(score: Score) -> Iterator[tuple[str, Any, list[Any], Any]]:
    yield "accuracy", score.accuracy, score.interval or [], score.base_accuracy
    yield "macro_f1", score.macro_f1, [], None
    yield "perplexity", score.perplexity, [], score.base_perplexity
    for name, metric in sorted((score.metrics or {}).items()):
        yield name, metric.mean, metric.interval, metric.base_mean


def task_of(evidence: Evidence) -> str:
    """In the hub's words."""
    generates = any(map(is_of_answers, evidence.score.scoring.heads.values()))
    return "text-generation" if generates else "text-classification"


def hub_base(evidence: Evidence) -> tuple[str, str] | None:
    """Its name and revision. A base in a folder, or the tiny one, has neither."""
    model = scores.section(evidence.native.inputs.config, "model")
    name, revision = model.get("base"), model.get("revision")
    return (name, revision) if isinstance(name, str) and isinstance(revision, str) else None


def model_name(evidence: Evidence) -> str:
    """Not the folder's, or the same chain would give other bytes in another place."""
    check = evidence.score.export_check
    form = [check.format, check.quantize] if check else []
    return "-".join(filter(None, ["adapter", f"{evidence.native.scoring.adapter!s:.8}", *form]))
