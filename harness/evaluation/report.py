"""Write a score's files, and word it for a terminal. No torch."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tabulate import tabulate

from harness.errors import printable
from harness.evaluation.metrics import Prediction
from harness.identity.files import write_atomically

Scores = Mapping[str, Mapping[str, Any]]
_METRICS = ("accuracy", "perplexity")
_COLUMNS = (
    ("macro_f1", "macro-F1", ".3f"),
    ("majority_accuracy", "majority", ".1%"),
    ("base_accuracy", "no delta", ".1%"),
    ("perplexity", "perplexity", ".4g"),
    ("base_perplexity", "with no delta", ".4g"),
)


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    lines = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) for row in predictions)
    # With no rows this is one blank line, for DVC warns of an empty output.
    write_atomically(path, ("\n".join(lines) + "\n").encode())


def write_metrics(path: Path, results: Mapping[str, Any]) -> None:
    """Few figures keep `dvc metrics show` short. The receipt has the rest."""
    metrics: dict[str, dict[str, float]] = {head: {} for head in results["scores"]}
    for split, scores in _splits(results).items():
        prefix = "" if split == "test" else f"{split}_"
        for head, score in scores.items():
            metrics[head] |= {prefix + key: score[key] for key in _METRICS if key in score}
    write_atomically(path, (json.dumps(metrics, indent=2) + "\n").encode())


def score_table(results: Mapping[str, Any]) -> list[str]:
    splits = _splits(results)
    rows = [
        {"head": printable(head)} | ({"split": split} if len(splits) > 1 else {}) | _cells(score)
        for split, scores in splits.items()
        for head, score in scores.items()
    ]
    table = [list(rows[0]), *([row.get(column, "") for column in rows[0]] for row in rows)]
    text = tabulate(table, tablefmt="plain", disable_numparse=True, preserve_whitespace=True)
    cut = results["truncated"] + results.get("validation", {}).get("truncated", 0)
    return text.split("\n") + [f"{cut:,} of these rows were cut to data.max_tokens"] * bool(cut)


def name_base(results: Mapping[str, Any]) -> str:
    source = results["base_source"]
    return source["name"] + (f" at {source['revision'][:12]}" if "revision" in source else "")


def install_notes(details: Mapping[str, Any]) -> Iterator[str]:
    for tower, count in details.get("left_out", {}).items():
        yield f"{count} tensors for the vision tower ({tower}) were left out: no text passes it"
    if sizes := details.get("vocabulary"):
        yield f"the vocabulary was resized from {sizes['stored']:,} to {sizes['trained']:,} tokens"


def _splits(results: Mapping[str, Any]) -> dict[str, Scores]:
    validation = results.get("validation")
    return {"test": results["scores"]} | (
        {"validation": validation["scores"]} if validation else {}
    )


def _cells(score: Mapping[str, Any]) -> dict[str, str]:
    low, high = score["interval"]
    cells = {
        "rows": f"{score['rows']:,}",
        "exact match" if "perplexity" in score else "accuracy": f"{score['accuracy']:.1%}",
        "95% interval": f"{low:.1%} to {high:.1%}",
    }
    cells |= {title: format(score[key], form) for key, title, form in _COLUMNS if key in score}
    return cells | {"identity": f"{score['label']} {score['identity'][:12]}"}
