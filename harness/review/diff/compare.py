"""What changed between two sides, and why."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attrs import define, field

from harness.errors import UsageError
from harness.identity.adapter import (
    ADAPTER_NOTE,
    fields_that_matter,
    is_adapter,
    read_adapter_config,
    read_adapter_note,
)
from harness.identity.base import TOKENIZER_FILES
from harness.identity.files import digest_file, list_files
from harness.identity.weights import weight_files
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.project.params import flatten
from harness.receipts.checks import Reader, check_receipt
from harness.receipts.curves import looked_otherwise
from harness.receipts.findings import Finding, differences
from harness.receipts.frozen import is_repeatable
from harness.receipts.graph import in_order
from harness.receipts.omissions import omissions
from harness.receipts.portable import on_another_machine
from harness.receipts.receipt import Receipt
from harness.review.diff.causes import Pair, find_causes
from harness.review.diff.effects import find_effects, is_unexplained, same_outcome, unexplained
from harness.review.diff.sides import WORKING_TREE, Side
from harness.review.diff.tensors import compare_tensors
from harness.review.report import Report

_BLIND = ("hidden", "ignored", "no-sources", "undeclared-files", "unrecorded-code")


@define(kw_only=True)
class Diff(Report):
    old: str
    new: str
    same: list[str] = field(factory=list)


def diff(project: Project, old: Side, new: Side) -> Diff:
    if old.weights and new.weights:
        return _compare_weights(old.weights, new.weights)
    if old.weights or new.weights:
        raise UsageError("weights compare only with weights: name two files or folders of them")
    report = compare(old, new)
    if new.label == WORKING_TREE:
        report.remarks += _not_yet_run(project, new.receipts)
    return report


def compare(old: Side, new: Side) -> Diff:
    report = Diff(old=old.label, new=new.label, findings=old.problems + new.problems)
    if not (old.receipts or new.receipts or report.findings):
        report.findings.append(Finding("no-receipts", "", RECEIPTS))
    pairs = _pair(old, new, report)
    report.same = [b.stage for a, b in pairs if _is_same_run(a, b)]
    for a, b in pairs:
        if looked_otherwise(a, b):
            rows = (side.results["validation"]["rows"] for side in (a, b))
            report.remarks.append(Finding("other-curve", b.stage, "validation.rows", *rows))
        elif b.stage in report.same and a.id != b.id:
            report.remarks.append(Finding("retimed", b.stage, "id", a.id, b.id))
    report.remarks += [remark for a, b in pairs for remark in _blind_spots(a, b)]
    pairs = [(a, b) for a, b in pairs if b.stage not in report.same]
    report.findings += find_causes(old, new, pairs)
    for a, b in pairs:
        report.findings += _judge(a, b)
        find_effects(old, new, a, b, report)
        report.remarks += [
            Finding("resumed", b.stage, "stretches", details={"side": side.label})
            for side, receipt in ((old, a), (new, b))
            if not is_repeatable(receipt)
        ]
    return report


def _is_same_run(a: Receipt, b: Receipt) -> bool:
    if not (is_repeatable(a) and is_repeatable(b)):
        return a.id == b.id
    # The same tensors in other bytes are no nondeterminism, and a difference all the same.
    was, now = ([d["sha256"] for d in run.outputs.values() if "weights" in d] for run in (a, b))
    return a.input_id == b.input_id and was == now and not is_unexplained(a, b)


def _blind_spots(a: Receipt, b: Receipt) -> Iterator[Finding]:
    """Where the two runs may differ, with nothing in their receipts to show it."""
    yield from (remark for remark in omissions(b) if remark.kind in _BLIND)
    was, now = ({d["sha256"] for d in one.outputs.values() if "metrics" in d} for one in (a, b))
    if was and now and was != now:
        if "metrics" in a.omitted and "metrics" in b.omitted:
            yield from (remark for remark in omissions(b) if remark.kind == "unread-metrics")
        else:
            yield Finding("fewer-metrics", b.stage, "metrics")


def _pair(old: Side, new: Side, report: Diff) -> list[Pair]:
    if old.single and new.single:
        return list(zip(old.receipts.values(), new.receipts.values(), strict=False))
    unread = {problem.stage for problem in report.findings}
    pairs = []
    for receipt in in_order((old.receipts | new.receipts).values()):
        a, b = old.receipts.get(receipt.stage), new.receipts.get(receipt.stage)
        if a and b:
            pairs.append((a, b))
        elif receipt.stage not in unread and not (new if a else old).single:
            details = {"verdict": receipt.verdict, "scores": receipt.results.get("scores")}
            ids = (a and a.id, b and b.id)
            kind = "removed" if a else "added"
            report.findings.append(Finding(kind, receipt.stage, receipt.stage, *ids, details))
    return pairs


def _judge(a: Receipt, b: Receipt) -> Iterator[Finding]:
    if is_unexplained(a, b):
        yield unexplained(b, "input_id", a.input_id, b.input_id)
    elif a.input_id != b.input_id and is_repeatable(b) and same_outcome(a, b):
        details = {"portable": True} if on_another_machine(a, b) else {}
        yield Finding("harmless", b.stage, "input_id", a.input_id, b.input_id, details)


def _not_yet_run(project: Project, receipts: dict[str, Receipt]) -> Iterator[Finding]:
    """A diff compares receipts, so an edit that has not been run would pass for no change."""
    read = Reader.of_cache()
    try:
        for receipt in in_order(receipts.values()):
            for finding in check_receipt(project, receipt, receipts, read):
                if finding.kind in ("param", "source", "artifact", "command"):
                    yield Finding("outdated", finding.stage, finding.name)
    except UsageError as error:
        yield Finding("unreadable", "", WORKING_TREE, found=str(error))


def _compare_weights(old: Path, new: Path) -> Diff:
    report = Diff(old=str(old), new=str(new))
    report.findings += compare_tensors("", weight_files(old), weight_files(new))
    files = list(differences("output", "", *(_files(side) for side in (old, new))))
    if files and not report.findings:
        report.remarks.append(Finding("same-tensors", "", "weights"))
    beside = [file for file in files if not file.name.endswith((".safetensors", ".index.json"))]
    if is_adapter(old) and is_adapter(new):
        configs = (fields_that_matter(read_adapter_config(side)) for side in (old, new))
        report.findings += differences("config", "", *configs)
        report.findings += differences("config", "", _note(old), _note(new))
        report.findings += [file for file in beside if file.name in TOKENIZER_FILES]
    elif old.is_dir() and new.is_dir():
        report.findings += beside
    return report


def _note(folder: Path) -> dict[str, Any]:
    note = read_adapter_note(folder)
    return flatten(note, f"{ADAPTER_NOTE}:") if note else {}


def _files(path: Path) -> dict[str, str]:
    if not path.is_dir():
        return {".safetensors": digest_file(path)}
    files = (file for file in list_files(path) if not file.name.startswith("._"))  # a Mac's
    return {file.relative_to(path).as_posix(): digest_file(file) for file in files}
