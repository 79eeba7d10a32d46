"""Write a score's files, and word it for a terminal. No torch."""

import json
from collections.abc import Iterable
from pathlib import Path

from tabulate import tabulate

from harness.errors import printable
from harness.evaluation.metrics import Prediction
from harness.identity.files import write_atomically
from harness.receipts.results import Score, ScoreResults, SplitScores


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    lines = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) for row in predictions)
    # With no rows this is one blank line, for DVC warns of an empty output.
    write_atomically(path, ("\n".join(lines) + "\n").encode())


def write_metrics(path: Path, results: ScoreResults) -> None:
    """Few figures keep `dvc metrics show` short. The receipt has the rest."""
    metrics: dict[str, dict[str, float]] = {head: {} for head in results.scores}
    for split, part in _splits(results).items():
        prefix = "" if split == "test" else f"{split}_"
        for head, score in part.scores.items():
            metrics[head][f"{prefix}accuracy"] = score.accuracy
            if score.perplexity is not None:
                metrics[head][f"{prefix}perplexity"] = score.perplexity
    write_atomically(path, (json.dumps(metrics, indent=2) + "\n").encode())


def score_table(results: ScoreResults) -> list[str]:
    splits = _splits(results)
    rows = [
        {"head": printable(head)} | ({"split": split} if len(splits) > 1 else {}) | _cells(score)
        for split, part in splits.items()
        for head, score in part.scores.items()
    ]
    table = [list(rows[0]), *([row.get(column, "") for column in rows[0]] for row in rows)]
    text = tabulate(table, tablefmt="plain", disable_numparse=True, preserve_whitespace=True)
    cut = sum(part.truncated for part in splits.values())
    return text.split("\n") + [f"{cut:,} of these rows were cut to data.max_tokens"] * bool(cut)


def _splits(results: ScoreResults) -> dict[str, SplitScores]:
    return {"test": results, **({"validation": results.validation} if results.validation else {})}


def _cells(score: Score) -> dict[str, str]:
    low, high = score.interval
    cells = {
        "rows": f"{score.rows:,}",
        "accuracy" if score.perplexity is None else "exact match": f"{score.accuracy:.1%}",
        "95% interval": f"{low:.1%} to {high:.1%}",
    }
    for title, value, form in (
        ("macro-F1", score.macro_f1, ".3f"),
        ("majority", score.majority_accuracy, ".1%"),
        ("no delta", score.base_accuracy, ".1%"),
        ("perplexity", score.perplexity, ".4g"),
        ("with no delta", score.base_perplexity, ".4g"),
    ):
        cells |= {} if value is None else {title: format(value, form)}
    return cells | {"identity": f"{score.label} {score.identity!s:.12}"}
