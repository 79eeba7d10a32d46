"""Scores from predictions. Evaluation and `harness verify` share this arithmetic."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from harness.errors import UsageError
from harness.evaluation.statistics import interval_of_mean, wilson_interval
from harness.receipts.results import ClassScore, MetricScore, Score

# Enough to tell any two counts apart, and short enough to read in a pull request.
DECIMALS = 6
CUT = "…"
"""Ends a generated text that goes on."""

Prediction = Mapping[str, Any]
"""One row: `{"id": ..., "label": {head: text or None}, "predicted": {...}, "base": {...}}`.

That of a completion also has its count of `tokens`, their summed `nll`, whether its text was
`cut_off`, and its `metrics` by name. The last three come again as `base_nll` and so on.
"""


def macro_f1(labels: Sequence[str], predicted: Sequence[str]) -> float:
    """The mean F1 of every class that occurs as a label or as a prediction."""
    hits = Counter(label for label, guess in zip(labels, predicted, strict=True) if label == guess)
    mentions = Counter(labels) + Counter(predicted)
    return math.fsum(2 * hits[name] / count for name, count in mentions.items()) / len(mentions)


def score_classes(labels: Sequence[str], predicted: Sequence[str]) -> dict[str, ClassScore]:
    hits = Counter(label for label, guess in zip(labels, predicted, strict=True) if label == guess)
    rows, guesses = Counter(labels), Counter(predicted)
    return {
        str(name): ClassScore(
            rows=rows[name],
            precision=round(hits[name] / guesses[name], DECIMALS) if guesses[name] else None,
            recall=round(hits[name] / rows[name], DECIMALS) if rows[name] else None,
        )
        for name in sorted(rows | guesses, key=str)
    }


def scored_rows(predictions: Sequence[Prediction], head: str) -> Sequence[Prediction]:
    """Those that have a label for this head. Plain text has none, and is scored by its `nll`."""
    rows = [row for row in predictions if row["label"][head] is not None]
    return rows if rows or not all("nll" in row for row in predictions) else predictions


def score_head(
    predictions: Sequence[Prediction],
    head: str,
    majority_label: str | None = None,
    metrics: Collection[str] = (),
) -> Score:
    """`metrics` are names in each row's `metrics`."""
    rows = scored_rows(predictions, head)
    if not rows:
        raise UsageError(f"no row to score has a label for the head {head!r}")
    labels = [row["label"][head] for row in rows]
    if labels[0] is None:
        return Score(rows=len(rows), **_perplexities(rows))

    def count_correct(column: str) -> int:
        return sum(row[column][head] == row["label"][head] for row in rows)

    correct = count_correct("predicted")
    figures: dict[str, Any] = {}
    if all("nll" in row for row in rows):
        figures |= _perplexities(rows)
    elif not all("cut_off" in row for row in rows):  # a server may give texts with no `nll`
        predicted = [row["predicted"][head] for row in rows]
        figures["macro_f1"] = round(macro_f1(labels, predicted), DECIMALS)
        figures["classes"] = score_classes(labels, predicted)
    if all("base" in row for row in rows):
        figures["base_accuracy"] = round(count_correct("base") / len(rows), DECIMALS)
    if all("cut_off" in row for row in rows):
        figures["cut_off"] = sum(row["cut_off"] is True for row in rows)
    if majority_label is not None:
        figures["majority_accuracy"] = round(labels.count(majority_label) / len(rows), DECIMALS)
    return Score(
        rows=len(rows),
        correct=correct,
        accuracy=round(correct / len(rows), DECIMALS),
        interval=[round(end, DECIMALS) for end in wilson_interval(correct, len(rows))],
        majority_label=majority_label,
        metrics={name: _score_metric(rows, name) for name in metrics} or None,
        **figures,
    )


def _score_metric(rows: Sequence[Prediction], name: str) -> MetricScore:
    def mean(key: str) -> float:
        return round(math.fsum(row[key][name] for row in rows) / len(rows), DECIMALS)

    ends = interval_of_mean([row["metrics"][name] for row in rows])
    return MetricScore(
        mean=mean("metrics"),
        interval=[round(end, DECIMALS) for end in ends],
        base_mean=mean("base_metrics") if all("base_metrics" in row for row in rows) else None,
    )


def _perplexities(rows: Sequence[Prediction]) -> dict[str, Any]:
    """Per token, over all the completions together."""
    try:
        found: dict[str, Any] = {"tokens": sum(row["tokens"] for row in rows)}
        for key, name in (("nll", "perplexity"), ("base_nll", "base_perplexity")):
            if all(key in row for row in rows):
                mean = math.fsum(row[key] for row in rows) / found["tokens"]
                # By its digits, as `exp` may differ in its last bit from one system to the next.
                found[name] = float(f"{math.exp(mean):.{DECIMALS}g}")
    except (KeyError, TypeError, ArithmeticError) as error:
        raise UsageError(f"the rows' tokens and nll give no perplexity: {error!r}") from error
    return found
