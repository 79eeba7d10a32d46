"""Scores, read from receipts and worked out again from predictions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.evaluation.metrics import Prediction, score_head
from harness.identity.files import unreadable
from harness.identity.roles import score_identity
from harness.identity.strict_json import load_object
from harness.receipts.findings import Finding, differences
from harness.receipts.metrics_files import Figures
from harness.receipts.receipt import Receipt
from harness.receipts.results import Score, SplitScores

VALIDATION = "validation."
OF_OUR_STAGES = ("gates", "chain", "head_counts", "shared_rows", "install")
"""Keys of results by which the bundled stages are known: their other figures are no scores."""
_NO_SCORES = ("metrics", "backends", "failures", "leftovers", "format", "truncated", "base")
_NOT_FROM_ROWS = ("identity", "label")


def section(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Results are any JSON, so a key that we know may hold something else."""
    value = values.get(key)
    return value if isinstance(value, dict) else {}


def splits(receipt: Receipt) -> dict[str, SplitScores]:
    """By the prefix of that split's results."""
    validation = receipt.scoring.validation
    further = {VALIDATION: validation} if validation and validation.scores else {}
    return {"": receipt.scoring, **further}


def validation_scores(receipt: Receipt) -> dict[str, Score]:
    return receipt.scoring.validation.heads if receipt.scoring.validation else {}


def headlines(score: Score, prefix: str) -> dict[str, Any]:
    return {f"{prefix}accuracy": score.accuracy, f"{prefix}perplexity": score.perplexity}


def figures(receipt: Receipt) -> dict[str, Any]:
    """Its metrics; and of a user's own stage, each other figure that it reported."""
    results = receipt.results
    if any(key in results for key in OF_OUR_STAGES):
        return section(results, "metrics")
    own = {key: value for key, value in results.items() if key not in _NO_SCORES}
    shown = tuple(
        f"{prefix}scores.{head}."
        for prefix, split in splits(receipt).items()
        for head, score in split.heads.items()
        if score.has_accuracy
    )
    found = {key: value for key, value in Figures().of(own).items() if not key.startswith(shown)}
    if not isinstance(metrics := results.get("metrics", {}), dict):
        metrics = Figures().of({"metrics": metrics})
    return found | metrics


def is_score(receipt: Receipt) -> bool:
    return bool(receipt.scoring.scores or figures(receipt))


def predictions_name(receipt: Receipt, split: SplitScores) -> str | None:
    if split.predictions in receipt.outputs:
        return split.predictions
    return next((name for name in receipt.outputs if name.endswith("predictions.jsonl")), None)


def read_predictions(path: Path, name: str) -> list[Prediction]:
    try:
        lines = [(n, line) for n, line in enumerate(path.read_bytes().splitlines(), 1) if line]
    except OSError as error:
        raise unreadable(path, error) from error
    rows: list[Prediction] = []
    for number, line in lines:
        row = load_object(line, f"{name}, line {number},")
        columns = [row.get("label"), row.get("predicted"), row.get("base", row.get("label"))]
        if not all(_is_column(column, row.get("label")) for column in columns):
            raise UsageError(f"{name}, line {number}, lacks a label and a prediction for each head")
        if rows and row["label"].keys() != rows[0]["label"].keys():
            raise UsageError(f"{name}, line {number}, has other heads than the first line")
        rows.append(row)
    return rows


def _is_column(column: Any, heads: Any) -> bool:
    if not isinstance(column, dict) or not isinstance(heads, dict):
        return False
    return heads.keys() <= column.keys() and not any(
        isinstance(value, dict | list) for value in column.values()
    )


def check_scores(
    stage: str, split: SplitScores, rows: Sequence[Prediction], prefix: str
) -> Iterator[Finding]:
    """`expected` is what the predictions give, and `found` what the receipt claims.

    Every key that is claimed is compared, so one that no `Score` has is a finding too.
    """
    claimed = split.heads
    labelled = {head for row in rows for head, label in row["label"].items() if label is not None}
    for head in sorted(claimed.keys() | labelled):
        claim = claimed.get(head, Score.read({}))
        score = claim.as_json()
        worked_out = _work_out(rows, head, claim) if head in labelled else {}
        keys = {*score, "accuracy"}.difference(_NOT_FROM_ROWS)
        yield from differences(
            "score",
            stage,
            {f"{prefix}scores.{head}.{key}": worked_out.get(key) for key in keys},
            {f"{prefix}scores.{head}.{key}": score.get(key) for key in keys},
        )
        if not score and not worked_out:
            yield Finding("score", stage, f"{prefix}scores.{head}", None, score)


def _work_out(rows: Sequence[Prediction], head: str, claimed: Score) -> dict[str, Any]:
    try:
        return score_head(rows, head, claimed.majority_label).as_json()
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"the predictions of {head} cannot be scored: {error!r}") from error


def check_identities(receipt: Receipt) -> Iterator[Finding]:
    roles = receipt.scoring.identities
    for prefix, split in splits(receipt).items():
        if not roles or not (prefix or isinstance(split.rows, str)):
            continue
        possible = [score_identity(role, str(split.rows)) for role in roles.values()]
        for head, score in split.heads.items():
            if score.identity not in possible:
                name = f"{prefix}scores.{head}.identity"
                yield Finding("identity", receipt.stage, name, None, score.identity)


def check_metrics(receipt: Receipt, name: str, metrics: Mapping[str, Any]) -> Iterator[Finding]:
    """The file that `dvc metrics show` prints has to tell the same story."""
    for head, score in receipt.scoring.heads.items():
        shown, validation = section(metrics, head), validation_scores(receipt).get(head)
        known = score.as_json() | headlines(validation or Score.read({}), "validation_")
        shared = shown.keys() & known.keys()
        yield from differences(
            "metrics",
            receipt.stage,
            {f"{name}:{head}.{key}": known[key] for key in shared},
            {f"{name}:{head}.{key}": shown[key] for key in shared},
        )


def compare_predictions(
    old: Sequence[Prediction], new: Sequence[Prediction], head: str
) -> dict[str, Any]:
    """Pair the rows that have the same id and the same label on both sides."""
    before, after = _by_id(old, head), _by_id(new, head)
    pairs = [(before[key], after[key]) for key in after if key in before]
    flipped = [
        {"id": a.get("id"), "label": a["label"][head]}
        | {"was": a["predicted"][head], "now": b["predicted"][head]}
        for a, b in pairs
        if a["predicted"][head] != b["predicted"][head]
    ]
    gained = sum(row["now"] == row["label"] for row in flipped)
    lost = sum(row["was"] == row["label"] for row in flipped)
    return {
        "paired": len(pairs),
        "unpaired": len(before) + len(after) - 2 * len(pairs),
        "flipped": flipped,
        "gained": gained,
        "lost": lost,
        "p_value": mcnemar(gained, lost),
    }


def _by_id(rows: Sequence[Prediction], head: str) -> dict[tuple[str, Any, int], Prediction]:
    keyed, seen = {}, dict[tuple[str, Any], int]()
    for row in rows:
        if row["label"].get(head) is not None:
            key = (repr(row.get("id")), row["label"][head])
            seen[key] = seen.get(key, 0) + 1  # rows that share an id pair off in order
            keyed[*key, seen[key]] = row
    return keyed


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value that a flip is as likely to be a gain as a loss."""
    flips = gained + lost
    scale = math.lgamma(flips + 1) - flips * math.log(2)
    tail = math.fsum(
        math.exp(scale - math.lgamma(k + 1) - math.lgamma(flips - k + 1))
        for k in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * tail)
