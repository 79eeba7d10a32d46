"""From the evidence to what each section of a page shows."""

import csv
import math
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen
from markupsafe import Markup

from harness.cli.render.html import charts
from harness.cli.render.html.rows import Flips, confusion_of, flips_of, samples_of
from harness.cli.render.scores import figure
from harness.cli.render.text import Row, count, percent
from harness.evaluation.metrics import Prediction
from harness.evaluation.text_metrics import is_number
from harness.project.layout import CURVE, STEPS
from harness.publish.evidence import Evidence
from harness.publish.figures import Figure, figures_of
from harness.receipts.receipt import Receipt
from harness.review import scores
from harness.review.audit.run_details import is_gate
from harness.review.scores import is_of_answers

_CURVES = {"training loss": (STEPS, "loss"), "validation loss": (CURVE, "validation_loss")}


@frozen
class Headline:
    title: str
    value: str
    notes: list[str]


@frozen
class Gates:
    stage: str
    id: str
    passed: int
    chart: Markup | None
    exact: int
    """How many allow no difference at all, and so have no place on the chart."""
    rows: list[Row]


def headlines(receipt: Receipt) -> list[Headline]:
    """The first figure of each head, and each further metric."""
    tested = [one for one in figures_of(receipt) if one.split == "test"]
    first = {one.head: one for one in reversed(tested)}
    found = [
        Headline(f"{one.head}: {one.title}", word(one, one.value), list(_notes(one)))
        for one in tested
        if one is first[one.head] or one.interval
    ]
    metrics = list(scores.figures(receipt).items())
    return found or [Headline(name, figure(value), []) for name, value in metrics[:12]]


def word(of: Figure, value: Any) -> str:
    return percent(value) if of.name == "accuracy" else figure(value)


def interval(of: Figure) -> str:
    return " to ".join(word(of, end) for end in of.interval or ())


def _notes(one: Figure) -> Iterator[str]:
    yield f"95% interval {interval(one)}" if one.interval else "no interval"
    base = one.without_delta
    yield count(one.count, "row") + (
        "" if base is None else f", {word(one, base)} without the delta"
    )


def figure_rows(receipt: Receipt) -> list[Row]:
    return [
        (
            *(one.split, one.head, one.title, word(one, one.value), interval(one)),
            "" if one.without_delta is None else word(one, one.without_delta),
            f"{one.count:,}",
        )
        for one in figures_of(receipt)
    ]


def curves(runs: Mapping[str, Evidence]) -> dict[str, Markup]:
    drawn = {}
    for label, (name, column) in _CURVES.items():
        if read := {side: xy for side, run in runs.items() if (xy := _points(run, name, column))}:
            drawn[label] = charts.draw_curves(read, label)
    return drawn


def _points(evidence: Evidence, name: str, column: str) -> dict[int, float]:
    """A stage of the user's may write anything under that name, and then it has no curve."""
    path = evidence.training and evidence.output(evidence.training, name)
    try:
        table = csv.DictReader(path.read_text("utf-8").splitlines() if path else [])
        points = {int(row["step"]): float(row[column]) for row in table}
    except (ValueError, TypeError, KeyError, csv.Error):
        return {}
    return {step: loss for step, loss in points.items() if is_number(step) and is_number(loss)}


def predictions(evidence: Evidence) -> dict[str, Any]:
    rows, heads = evidence.predictions(evidence.score), evidence.score.scoring.heads
    answers = [head for head, score in heads.items() if is_of_answers(score)]
    return {
        "has_rows": bool(rows),
        "confusions": [confusion_of(rows, head) for head in heads if rows and head not in answers],
        "samples": [sample for head in answers for sample in samples_of(rows, head)],
    }


def own_flips(evidence: Evidence) -> Flips | None:
    """An export is set against the adapter, and the adapter against the base."""
    score, rows = evidence.score, evidence.predictions(evidence.score)
    before: list[Prediction]
    if evidence.native is score:
        before = [{**row, "predicted": row["base"]} for row in rows if "base" in row]
        sides = "without the delta", "with the adapter"
    else:
        before = evidence.predictions(evidence.native)
        sides = "the adapter", "the export" if score.export_check else "the server"
    heads = {head: one for head, one in score.scoring.heads.items() if one.has_accuracy}
    if not (before and rows and heads):
        return None
    # The base is decoded only until it is wrong, so its wrong answers differ from any other.
    others = evidence.native is not score or not any(map(is_of_answers, heads.values()))
    flipped = {head: scores.compare_predictions(before, rows, head)["flipped"] for head in heads}
    return flips_of(flipped, *sides, others=others)


def gates(evidence: Evidence) -> list[Gates]:
    return [_gates_of(receipt) for receipt in evidence.ordered if is_gate(receipt)]


def _gates_of(receipt: Receipt) -> Gates:
    rows: list[Row] = []
    shares, exact = {}, 0
    for name, gate in receipt.gating.gates.items():
        if not (worst := gate.worst):
            rows.append((name, str(gate.status), gate.cause or "", "", ""))
            continue
        what = f"{worst.measure} of {worst.tensor}, in {worst.case}"
        rows.append((name, str(gate.status), what, str(worst.value), str(worst.bound)))
        if worst.bound == 0 == worst.value:
            exact += 1
        else:
            is_finite = is_number(worst.value) and is_number(worst.bound) and worst.bound > 0
            shares[name] = worst.value / worst.bound if is_finite else math.inf
    passed = sum(status == "pass" for status in receipt.gating.statuses.values())
    chart = charts.draw_gates(shares) if shares else None
    return Gates(receipt.stage, receipt.id, passed, chart, exact, rows)


def digests(evidence: Evidence) -> list[Row]:
    native, check = evidence.native.scoring, evidence.score.export_check
    found = [("adapter", native.adapter), ("test rows", native.rows)]
    found += [(f"base {part}", digest) for part, digest in native.base.items()]
    found += [(name, one.get("sha256")) for name, one in (check.files if check else {}).items()]
    found += [(f"score of {x}", one.identity) for x, one in evidence.score.scoring.heads.items()]
    found += [(f"receipt of {receipt.stage}", receipt.id) for receipt in evidence.ordered]
    return [(name, str(digest)) for name, digest in found if digest]
