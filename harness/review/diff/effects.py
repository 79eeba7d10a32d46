"""What changed in a stage's outputs: from file to tensor, and from score to row."""

import csv
import posixpath
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from attrs import asdict, evolve

from harness.errors import UsageError
from harness.identity.adapter import ADAPTER_CONFIG
from harness.identity.canonical import same_value
from harness.project.dvc_yaml import is_within
from harness.project.layout import SNAPSHOTS
from harness.project.params import flatten
from harness.receipts.curves import without_other_curves
from harness.receipts.findings import Finding, differences
from harness.receipts.frozen import is_repeatable
from harness.receipts.omissions import hidden_inputs, leftovers_of
from harness.receipts.portable import portable_version
from harness.receipts.receipt import Receipt
from harness.receipts.results import Score, SplitScores
from harness.review import scores
from harness.review.diff.causes import Pair, mark_line_endings
from harness.review.diff.sides import Side
from harness.review.diff.tensors import compare_tensors
from harness.review.report import Report


def comparable_files(receipt: Receipt) -> dict[str, str]:
    """A metrics file of `harness run` may hold the time, so its numbers stand for it."""
    return {name: d["sha256"] for name, d in receipt.outputs.items() if "metrics" not in d}


def comparable_outputs(receipt: Receipt) -> dict[str, Any]:
    """Weights by their tensors, and an adapter's config by its maths.

    PEFT and safetensors write some keys in an order that varies from one process to the next.
    """
    outputs: dict[str, Any] = dict(comparable_files(receipt))
    for name, digests in receipt.outputs.items():
        if "weights" in digests:
            outputs[name] = [digests["weights"], digests.get("adapter")]
        if "adapter" in digests:
            outputs.pop(posixpath.join(posixpath.dirname(name), ADAPTER_CONFIG), None)
    return outputs


def comparable_results(receipt: Receipt, *, identities: bool = False) -> dict[str, Any]:
    """An identity covers the inputs, so it moves with a comment."""
    aside = ("leftovers", "stretches") if portable_version(receipt) else ("leftovers",)
    results = {key: value for key, value in receipt.results.items() if key not in aside}
    return {
        name: value
        for name, value in flatten(results).items()
        if identities or not (name.startswith("identities.") or name.endswith(".identity"))
    }


def on_common_terms(a: Receipt, b: Receipt) -> tuple[Receipt, Receipt]:
    """An older receipt has fewer of the figures in its result files: only those can be compared."""
    a, b = without_other_curves(a, b)
    if ("metrics" in a.omitted) == ("metrics" in b.omitted):
        return a, b
    return (_as_older(a, b), b) if "metrics" in a.omitted else (a, _as_older(b, a))


def _as_older(receipt: Receipt, older: Receipt) -> Receipt:
    known, by_bytes = scores.section(older.results, "metrics"), comparable_files(older)
    figures = {k: v for k, v in scores.section(receipt.results, "metrics").items() if k in known}
    results = {k: v for k, v in receipt.results.items() if k != "metrics"}
    results |= {"metrics": figures} if figures else {}
    outputs = {
        name: {kind: d for kind, d in digests.items() if kind != "metrics" or name not in by_bytes}
        for name, digests in receipt.outputs.items()
    }
    return evolve(receipt, results=results, outputs=outputs)


def same_outcome(a: Receipt, b: Receipt, *, identities: bool = False) -> bool:
    def outcome(receipt: Receipt) -> list[Any]:
        results = comparable_results(receipt, identities=identities)
        return [receipt.verdict, comparable_outputs(receipt), results]

    return same_value(*map(outcome, on_common_terms(a, b)))


def is_unexplained(a: Receipt, b: Receipt) -> bool:
    """Do the receipts have the same inputs, and other outputs?"""
    if a.id == b.id or not (is_repeatable(a) and is_repeatable(b)):
        return False
    if a.input_id == b.input_id:
        return not same_outcome(a, b, identities=True)
    # A harmless change upstream moves every id below it, and must not hide this.
    reads = [asdict(evolve(side.inputs, upstream={}), recurse=False) for side in (a, b)]
    same_reads = a.inputs.upstream.keys() == b.inputs.upstream.keys() and same_value(*reads)
    was, now = map(comparable_outputs, without_other_curves(a, b))
    return same_reads and was != now


def unexplained(receipt: Receipt, name: str, expected: str, found: str) -> Finding:
    """It is nondeterminism only if the receipt leaves none of its inputs out."""
    hidden = [*hidden_inputs(receipt), *receipt.omitted.get("code", ())]
    kind, details = ("unexplained", {"hidden": hidden}) if hidden else ("nondeterministic", {})
    return Finding(kind, receipt.stage, name, expected, found, details)


def find_effects(old: Side, new: Side, a: Receipt, b: Receipt, report: Report) -> None:
    a, b = on_common_terms(a, b)
    if a.verdict != b.verdict:
        details = {"failures": b.results.get("failures", [])}
        report.findings.append(
            Finding("verdict", b.stage, "verdict", a.verdict, b.verdict, details)
        )
    for change in differences("output", b.stage, comparable_files(a), comparable_files(b)):
        was, now = a.outputs.get(change.name, {}), b.outputs.get(change.name, {})
        if change.name in leftovers_of(b):
            change.details["leftover"] = True
        if "weights" in was and was["weights"] == now.get("weights"):
            change.details["same_tensors"] = True
        report.findings.append(mark_line_endings(old, new, change))
        if was.get("adapter") != now.get("adapter"):
            adapters = was.get("adapter"), now.get("adapter")
            report.findings.append(Finding("adapter", b.stage, "adapter", *adapters))
        # A snapshot's tensors would only repeat the first step that differs.
        if was and now and not (change.details or is_within(change.name, [SNAPSHOTS])):
            _look_inside(old, new, change, "weights" in was and "weights" in now, report)
    worded: tuple[str, ...] = ()
    before, after, unscored = scores.splits(a), scores.splits(b), SplitScores.read({})
    for prefix in before | after:
        pair = before.get(prefix, unscored), after.get(prefix, unscored)
        rows = _changed_predictions(old, new, (a, b), pair, report)
        report.findings += _compare_scores(b.stage, pair, rows, prefix)
        worded += tuple(f"{prefix}scores.{head}." for split in pair for head in split.heads)
    told = [(f.expected, f.found) for f in report.findings if f.kind in ("adapter", "output")]
    for change in differences("result", b.stage, comparable_results(a), comparable_results(b)):
        if not change.name.startswith(worded) and (change.expected, change.found) not in told:
            report.findings.append(change)


def _look_inside(old: Side, new: Side, change: Finding, is_weights: bool, report: Report) -> None:
    if not is_weights and not change.name.endswith("steps.csv"):
        return
    found = [old.path(change.name, change.expected), new.path(change.name, change.found)]
    paths = _both(old, new, found, change, report)
    if paths and is_weights:
        for finding in compare_tensors(change.stage, paths[:1], paths[1:]):
            finding.details["file"] = change.name
            report.findings.append(finding)
    elif paths:
        report.findings += _first_other_link(change, *paths)


def _both(
    old: Side, new: Side, paths: list[Path | None], file: Finding, report: Report
) -> list[Path]:
    if lacking := [side.label for side, path in zip((old, new), paths, strict=True) if not path]:
        report.remarks.append(Finding("skipped", file.stage, file.name, details={"sides": lacking}))
        return []
    return [path for path in paths if path]


def _first_other_link(change: Finding, old: Path, new: Path) -> Iterator[Finding]:
    tables = [csv.DictReader(p.read_text(errors="replace").splitlines()) for p in (old, new)]
    for a, b in zip_longest(*tables, fillvalue=dict[str, str]()):
        if a.get("link") != b.get("link"):
            details = {"step": (b or a).get("step")}
            yield Finding("step", change.stage, change.name, a.get("link"), b.get("link"), details)
            return


def _compare_scores(
    stage: str, pair: Sequence[SplitScores], rows: list[Any] | None, prefix: str
) -> Iterator[Finding]:
    for head in sorted({head for split in pair for head in split.heads}):
        a, b = (split.heads.get(head, Score.read({})) for split in pair)
        # An older receipt has no figures by class.
        ignored = {"identity": None} | ({} if a.classes and b.classes else {"classes": None})
        was, now = (scores.by_figure(score.as_json() | ignored) for score in (a, b))
        paired = scores.compare_predictions(rows[0], rows[1], head) if rows else {}
        moved = {f.name: [f.expected, f.found] for f in differences("", "", was, now)}
        if moved or paired.get("flipped"):
            details = {"figures": moved} | paired | ({"rows_lacking": True} if rows is None else {})
            if paired.get("paired") and pair[0].rows != pair[1].rows:
                details["other_rows"] = True  # an id may be no more than a row's number
            if "perplexity" in was | now:
                details["perplexity"] = [a.perplexity, b.perplexity]
            if metrics := _compare_metrics(a, b, rows, head):
                details["metrics"] = metrics
            yield Finding("score", stage, prefix + head, a.accuracy, b.accuracy, details)


def _compare_metrics(a: Score, b: Score, rows: list[Any] | None, head: str) -> dict[str, Any]:
    was, now = a.metrics or {}, b.metrics or {}
    return {
        name: {"means": [side[name].mean if name in side else None for side in (was, now)]}
        | (scores.compare_metric(rows[0], rows[1], head, name) if rows else {})
        for name in was | now
    }


def _changed_predictions(
    old: Side, new: Side, runs: Pair, pair: Sequence[SplitScores], report: Report
) -> list[Any] | None:
    """The rows of each side; or None, if they differ and cannot be read."""
    if not all(split.heads for split in pair):
        return []
    (a, b), (was, name) = runs, map(scores.predictions_name, runs, pair)
    if not was or not name or a.outputs[was]["sha256"] == b.outputs[name]["sha256"]:
        return []
    paths = [old.path(was, a.outputs[was]["sha256"]), new.path(name, b.outputs[name]["sha256"])]
    try:
        present = _both(old, new, paths, Finding("output", b.stage, name), report)
        return [scores.read_predictions(path, name) for path in present] or None
    except UsageError as error:
        report.remarks.append(Finding("unreadable", b.stage, name, found=str(error)))
        return None
