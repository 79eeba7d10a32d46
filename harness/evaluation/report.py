"""Write a score's files, and word it for a terminal. No torch."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.identity.files import write_atomically
from harness.metrics import Prediction

Scores = Mapping[str, Mapping[str, Any]]


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    lines = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) for row in predictions)
    write_atomically(path, "".join(f"{line}\n" for line in lines).encode())


def write_metrics(path: Path, scores: Scores) -> None:
    """Accuracy alone keeps `dvc metrics show` short. The receipt has the rest."""
    metrics = {head: {"accuracy": score["accuracy"]} for head, score in scores.items()}
    write_atomically(path, (json.dumps(metrics, indent=2) + "\n").encode())


def score_table(scores: Scores) -> list[str]:
    rows = [
        ["head", "rows", "accuracy", "95% interval", "macro-F1", "majority", "no delta", "identity"]
    ]
    for head, score in scores.items():
        low, high = score["interval"]
        rows.append(
            [
                head,
                f"{score['rows']:,}",
                f"{score['accuracy']:.1%}",
                f"{low:.1%} to {high:.1%}",
                f"{score['macro_f1']:.3f}",
                f"{score['majority_accuracy']:.1%}",
                f"{score['base_accuracy']:.1%}",
                f"{score['label']} {score['identity'][:12]}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
