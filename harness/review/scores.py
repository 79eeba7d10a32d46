"""Scores, read from receipts and worked out again from predictions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.evaluation.metrics import DECIMALS, Prediction, score_head, scored_rows
from harness.evaluation.statistics import mcnemar, paired_test
from harness.evaluation.text_metrics import BUILT_IN, is_number, load_metrics, measure
from harness.identity.files import unreadable
from harness.identity.roles import score_identity
from harness.identity.strict_json import load_object
from harness.receipts.findings import Finding, differences
from harness.receipts.metrics_files import Figures
from harness.receipts.receipt import Receipt
from harness.receipts.results import Score, SplitScores

VALIDATION = "validation."
OF_OUR_STAGES = (
    "gates",
    "chain",
    "head_counts",
    "shared_rows",
    "install",
    "export_check",
    "server_check",
)
"""Keys of results by which the bundled stages are known: their other figures are no scores."""
_NO_SCORES = ("metrics", "backends", "failures", "leftovers", "format", "truncated", "base")
_NOT_FROM_ROWS = ("identity", "label")
_BY_NAME = ("classes", "metrics")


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
    return score.headlines(prefix)


def figures(receipt: Receipt) -> dict[str, Any]:
    """Its metrics; and of a user's own stage, each other figure that it reported."""
    results = receipt.results
    if any(key in results for key in OF_OUR_STAGES):
        return _perplexities_alone(receipt) | section(results, "metrics")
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


def _perplexities_alone(receipt: Receipt) -> dict[str, Any]:
    """Those of plain text, which has no accuracy to be shown beside."""
    return {
        f"{prefix}{head}.{key}": value
        for prefix, split in splits(receipt).items()
        for head, score in split.heads.items()
        for key in ("perplexity", "base_perplexity")
        if not score.has_accuracy and (value := getattr(score, key)) is not None
    }


def is_score(receipt: Receipt) -> bool:
    return bool(receipt.scoring.scores or figures(receipt) or receipt.server_check)


def is_of_answers(score: Score) -> bool:
    return score.perplexity is not None or score.cut_off is not None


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
        claim, where = claimed.get(head, Score.read({})), f"{prefix}scores.{head}"
        score, worked_out = claim.as_json(), {}
        try:
            if rows and head in rows[0]["label"] and (own := scored_rows(rows, head)):
                metrics = list(claim.metrics or ())
                worked_out = score_head(own, head, claim.majority_label, metrics).as_json()
                yield from _check_values(stage, own, head, _recheckable(metrics), where)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"the predictions of {head} cannot be scored: {error!r}") from error
        keys = {*score, "accuracy"}.difference(_NOT_FROM_ROWS)
        sides = ({key: side.get(key) for key in keys} for side in (worked_out, score))
        yield from differences("score", stage, *(by_figure(one, f"{where}.") for one in sides))
        if not score and not worked_out:
            yield Finding("score", stage, where, None, score)


def by_figure(score: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A score's JSON, with a key for each class and each metric."""
    found: dict[str, Any] = {}
    for key, value in score.items():
        if key in _BY_NAME and value and isinstance(value, dict):
            found |= {f"{prefix}{key}.{name}": item for name, item in value.items()}
        else:
            found[prefix + key] = value
    return found


def _check_values(
    stage: str, rows: Sequence[Prediction], head: str, names: Sequence[str], where: str
) -> Iterator[Finding]:
    """For each metric, the first row whose value does not follow from its texts."""
    for name, metric in load_metrics(names).items():
        for row, key in product(rows, ("metrics", "base_metrics")):
            if key in row:
                value = measure({name: metric}, row, head, base=key != "metrics")[name]
                if value != row[key][name]:
                    which = f"{where}.{key}.{name} of row {row.get('id')}"
                    yield Finding("score", stage, which, value, row[key][name])
                    break


def _recheckable(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _why_unchecked(name)]


def _why_unchecked(name: str) -> str | None:
    if name not in BUILT_IN:
        return "a review never runs a project's own code"
    try:
        load_metrics([name])
    except UsageError as error:
        return str(error)
    return None


def not_rechecked(receipt: Receipt) -> Iterator[Finding]:
    """Remarks on the metrics whose value for each row has to be taken as it was recorded."""
    heads = (score for split in splits(receipt).values() for score in split.heads.values())
    for name in dict.fromkeys(name for score in heads for name in score.metrics or ()):
        if reason := _why_unchecked(name):
            yield Finding("metric-unchecked", receipt.stage, name, found=reason)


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
        known = score.as_json() | {name: one.mean for name, one in (score.metrics or {}).items()}
        known |= headlines(validation or Score.read({}), "validation_")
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
    pairs, unpaired = _pair(old, new, head)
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
        "unpaired": unpaired,
        "flipped": flipped,
        "gained": gained,
        "lost": lost,
        "p_value": mcnemar(gained, lost),
    }


def compare_metric(
    old: Sequence[Prediction], new: Sequence[Prediction], head: str, name: str
) -> dict[str, Any]:
    """Empty unless every paired row has a value on both sides."""
    pairs, _ = _pair(old, new, head)
    values: list[Any] = [[section(row, "metrics").get(name) for row in pair] for pair in pairs]
    if not values or not all(is_number(value) for pair in values for value in pair):
        return {}
    changes = [round(now - was, DECIMALS) for was, now in values]
    return {
        "paired": len(changes),
        "higher": sum(change > 0 for change in changes),
        "lower": sum(change < 0 for change in changes),
        "p_value": paired_test(changes),
    }


def _pair(
    old: Sequence[Prediction], new: Sequence[Prediction], head: str
) -> tuple[list[tuple[Prediction, Prediction]], int]:
    """With the count of the rows that are left over."""
    before, after = _by_id(old, head), _by_id(new, head)
    pairs = [(before[key], after[key]) for key in after if key in before]
    return pairs, len(before) + len(after) - 2 * len(pairs)


def _by_id(rows: Sequence[Prediction], head: str) -> dict[tuple[str, Any, int], Prediction]:
    keyed, seen = {}, dict[tuple[str, Any], int]()
    for row in rows:
        if row["label"].get(head) is not None:
            key = (repr(row.get("id")), row["label"][head])
            seen[key] = seen.get(key, 0) + 1  # rows that share an id pair off in order
            keyed[*key, seen[key]] = row
    return keyed
