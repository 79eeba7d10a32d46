"""Scores from predictions. Evaluation and `harness verify` share this arithmetic."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from harness.errors import UsageError
from harness.receipts.results import Score

Z_95 = 1.959963984540054
# Enough to tell any two counts apart, and short enough to read in a pull request.
DECIMALS = 6

Prediction = Mapping[str, Any]
"""One row: `{"id": ..., "label": {head: text or None}, "predicted": {...}, "base": {...}}`.

That of a completion also has its count of `tokens`, and their summed `nll` and `base_nll`.
"""


def wilson_interval(correct: int, rows: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays honest near 0% and 100%."""
    share, spread = correct / rows, Z_95 * Z_95 / rows
    centre = (share + spread / 2) / (1 + spread)
    half = Z_95 * math.sqrt(share * (1 - share) / rows + spread / (4 * rows)) / (1 + spread)
    return max(0.0, centre - half), min(1.0, centre + half)


def macro_f1(labels: Sequence[str], predicted: Sequence[str]) -> float:
    """The mean F1 of every class that occurs as a label or as a prediction."""
    hits = Counter(label for label, guess in zip(labels, predicted, strict=True) if label == guess)
    mentions = Counter(labels) + Counter(predicted)
    return math.fsum(2 * hits[name] / count for name, count in mentions.items()) / len(mentions)


def score_head(
    predictions: Sequence[Prediction], head: str, majority_label: str | None = None
) -> Score:
    """Score the rows that have a label for this head."""
    rows = [row for row in predictions if row["label"][head] is not None]
    if not rows:
        raise UsageError(f"no row to score has a label for the head {head!r}")
    labels = [row["label"][head] for row in rows]

    def count_correct(column: str) -> int:
        return sum(row[column][head] == row["label"][head] for row in rows)

    correct = count_correct("predicted")
    figures: dict[str, Any] = {}
    if all("nll" in row for row in rows):
        figures |= _perplexities(rows)
    else:
        predicted = [row["predicted"][head] for row in rows]
        figures["macro_f1"] = round(macro_f1(labels, predicted), DECIMALS)
    if all("base" in row for row in rows):
        figures["base_accuracy"] = round(count_correct("base") / len(rows), DECIMALS)
    if majority_label is not None:
        figures["majority_accuracy"] = round(labels.count(majority_label) / len(rows), DECIMALS)
    return Score(
        rows=len(rows),
        correct=correct,
        accuracy=round(correct / len(rows), DECIMALS),
        interval=[round(end, DECIMALS) for end in wilson_interval(correct, len(rows))],
        majority_label=majority_label,
        **figures,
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
