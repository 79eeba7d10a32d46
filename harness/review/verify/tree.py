"""Do the receipts hold for this tree? Every byte is read; no cache is trusted."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from attrs import evolve

from harness.errors import UsageError
from harness.identity.artifacts import identify_tensors
from harness.identity.canonical import digest_value
from harness.identity.files import read_limited
from harness.identity.strict_json import load_object
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.project.lockfile import LOCK_FILE
from harness.receipts.checks import Reader, check_receipt, declaration_of
from harness.receipts.codec import MAX_RECEIPT_BYTES
from harness.receipts.dvc_hashes import Tracking
from harness.receipts.external_inputs import (
    BASE,
    comparable_parts,
    external_roles,
    find_external,
    identity_of,
)
from harness.receipts.findings import Finding, differences
from harness.receipts.frozen import is_repeatable, segments_of
from harness.receipts.graph import in_order
from harness.receipts.metrics_files import read_figures
from harness.receipts.omissions import omissions
from harness.receipts.portable import portable_version
from harness.receipts.receipt import Receipt
from harness.receipts.store import current_paths, kept_paths
from harness.review import scores
from harness.review.reading import files_of, read_or_find, with_other_line_endings
from harness.review.report import Report
from harness.review.runtime_drift import runtime_differences
from harness.review.storage.dvc_cache import Stores
from harness.review.storage.git import Git, is_in_empty_submodule
from harness.review.verify.lockfile import UNCHECKED, LockCheck

_OF_AN_ADAPTER = ("weights", "adapter", "note", "tokenizer")


def verify(
    project: Project, *, allow_missing: bool = False, allow_stale: bool = False
) -> tuple[dict[str, Receipt], Report]:
    report, git = Report(), Git(project.root)
    receipts = {receipt.stage: receipt for receipt in in_order(_read_all(project, git, report))}
    unread = {path.stem for path in current_paths(project)} - receipts.keys()
    report.findings += _check_declared(project, receipts.keys() | unread)
    read, tensors = Reader.of_bytes(), functools.cache(identify_tensors)
    of_files = {}
    for receipt in receipts.values():
        found = of_files[receipt.stage] = [
            _explain(project, finding)
            for finding in check_receipt(project, receipt, receipts, read)
            if not (finding.kind == "upstream" and finding.name in unread)
        ]
        intact = files_of(receipt).keys() - {finding.name for finding in found}
        report.remarks += [finding for finding in found if finding.kind == "frozen"]
        report.findings += _mark_stale(git, receipt, [f for f in found if f.kind != "frozen"])
        report.findings += _guarded(
            receipt.stage, _check_tensors(project, receipt, intact, tensors)
        )
        report.findings += _guarded(receipt.stage, _check_results(project, receipt, intact))
        report.remarks += [*_unchecked(project, receipt, intact), *omissions(receipt)]
        report.remarks += _unchecked_base(project, receipt, read)
    report.findings += list(_check_absent_agree(report.findings))
    locks = LockCheck(Tracking(project), Stores(project.root), receipts)
    for finding in _guarded("", locks.check(of_files)):
        (report.remarks if finding.kind == UNCHECKED else report.findings).append(finding)
    report.remarks += runtime_differences(receipts.values())
    allowed = {"absent": allow_missing, "dangling": allow_missing, "stale": allow_stale}
    for finding in report.findings:
        if allowed.get(finding.kind) and not finding.details.get("source"):
            finding.details["allowed"] = True
    return receipts, report


def _read_all(project: Project, git: Git, report: Report) -> list[Receipt]:
    receipts, current = [], current_paths(project)
    for path in (*current, *kept_paths(project)):
        read = read_or_find(project, path, git)
        if isinstance(read, Finding):
            report.findings.append(read)
        elif (name := read.stage if path in current else read.id) != path.stem:
            report.findings.append(Finding("misnamed", "", project.relative(path), name, path.stem))
        elif path in current:
            receipts.append(read)
    if not current:
        report.findings.append(Finding("no-receipts", "", RECEIPTS))
    return receipts


def _check_declared(project: Project, present: set[str]) -> Iterator[Finding]:
    for declared in project.stages.values():
        records = declared.receipt in declared.outs
        wrapped = any("harness run " in command for command in declared.command)
        if (records or wrapped) and declared.name not in present:
            yield Finding("missing", declared.name, declared.receipt)
        if records and declared.receipt not in declared.uncached:
            yield Finding("cached", declared.name, declared.receipt)


def _guarded(stage: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    """One unreadable file does not hide the other findings."""
    try:
        yield from findings
    except UsageError as error:
        yield Finding("unreadable", stage, stage or LOCK_FILE, found=str(error))


def _explain(project: Project, finding: Finding) -> Finding:
    is_gone = finding.kind in ("source", "absent") and finding.found is None
    if is_gone and is_in_empty_submodule(project, finding.name):
        return evolve(finding, details=finding.details | {"submodule": True})
    is_file = finding.kind in ("source", "artifact") and "path" not in finding.details
    is_edited = is_file and finding.expected and finding.found
    if is_edited and finding.expected in with_other_line_endings(project.root / finding.name):
        return evolve(finding, details={"line_endings": True})
    return finding


def _mark_stale(git: Git, receipt: Receipt, findings: list[Finding]) -> list[Finding]:
    """Stale: the code that ran is still in this branch's history, and has been edited since."""
    if not any(finding.kind == "source" for finding in findings):
        return findings
    commit, _ = git.find_commit(receipt.committable_sources, [git.head], "HEAD")
    kind = "stale" if commit else "source"
    details: dict[str, Any] = {"commit": commit} if commit else {"shallow": git.shallow}
    return [
        evolve(f, kind=kind, details=f.details | details) if f.kind == "source" else f
        for f in findings
    ]


def _check_tensors(
    project: Project, receipt: Receipt, intact: set[str], read: Callable[[Path], Mapping[str, str]]
) -> Iterator[Finding]:
    for name, digests in files_of(receipt).items():
        if name not in intact or "weights" not in digests:
            continue
        folder = PurePosixPath(name).parent
        beside = [other for other in files_of(receipt) if PurePosixPath(other).parent == folder]
        found = read(project.root / name)
        # The adapter digest also covers the files beside it, which have findings of their own.
        for kind in _OF_AN_ADAPTER if intact.issuperset(beside) else ("weights",):
            if kind in digests and digests[kind] != found.get(kind):
                where = f"{name} ({kind})"
                yield Finding("digest", receipt.stage, where, digests[kind], found.get(kind))


def _check_results(project: Project, receipt: Receipt, intact: set[str]) -> Iterator[Finding]:
    yield from scores.check_identities(receipt)
    for prefix, split in scores.splits(receipt).items():
        if (name := scores.predictions_name(receipt, split)) in intact and split.heads:
            rows = scores.read_predictions(project.root / name, name)
            yield from scores.check_scores(receipt.stage, split, rows, prefix)
    for name in receipt.outputs.keys() & intact if receipt.scoring.heads else ():
        if PurePosixPath(name).name == "metrics.json":
            metrics = load_object(read_limited(project.root / name, MAX_RECEIPT_BYTES), name)
            yield from scores.check_metrics(receipt, name, metrics)
    reported = [name for name, digests in receipt.outputs.items() if "metrics" in digests]
    if reported and intact.issuperset(reported):
        claimed = scores.section(receipt.results, "metrics")
        ignored = receipt.inputs.declaration.get("ignored_metrics", ())
        figures, _ = read_figures(project, reported, ignored)
        if "metrics" not in receipt.omitted:  # an older receipt has only some of them
            figures = {key: value for key, value in figures.items() if key in claimed}
        yield from differences("score", receipt.stage, figures, claimed)


def _unchecked(project: Project, receipt: Receipt, intact: set[str]) -> Iterator[Finding]:
    yield from scores.not_rechecked(receipt)
    for prefix, split in scores.splits(receipt).items():
        name = scores.predictions_name(receipt, split)
        if split.scores and not (split.heads and name in intact):
            yield Finding("not-recomputed", receipt.stage, f"{prefix}scores", name)
    declared = project.stages.get(receipt.stage)
    checked = {*external_roles(receipt), *(declared.outside_deps if declared else ())}
    if segments_of(receipt):
        checked.add("checkpoint")  # it is removed when the training ends
        count = len(segments_of(receipt))
        details = {"portable": True} if is_repeatable(receipt) and portable_version(receipt) else {}
        yield Finding("resumed", receipt.stage, "stretches", found=count, details=details)
    for role, digests in receipt.roles.items():
        if role not in checked and not _is_also_a_dep(receipt, digests):
            yield Finding("outside", receipt.stage, role, identity_of(digests))


def _unchecked_base(project: Project, receipt: Receipt, read: Reader) -> Iterator[Finding]:
    if BASE in external_roles(receipt):
        with contextlib.suppress(UsageError):  # which is a finding already
            recorded = receipt.inputs.artifacts[BASE]
            _, path = find_external(project, declaration_of(project, receipt), BASE, recorded)
            if path and comparable_parts(receipt, BASE, read.base(path)) != read.base(path):
                yield Finding("extras-unchecked", receipt.stage, BASE)


def _is_also_a_dep(receipt: Receipt, digests: Mapping[str, Any]) -> bool:
    """Then it was checked under its path. A folder's digest follows from those of its files."""
    files = receipt.inputs.sources | {name: d["sha256"] for name, d in files_of(receipt).items()}
    for dep in receipt.inputs.declaration.get("deps", ()):
        below = {n.removeprefix(f"{dep}/"): files[n] for n in files if n.startswith(f"{dep}/")}
        if digests.get("sha256") == files.get(dep, digest_value(below)):
            return True
    return False


def _check_absent_agree(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Two receipts that differ about an absent file cannot both hold, whatever it is."""
    first: dict[str, Finding] = {}
    for absent in [finding for finding in findings if finding.kind in ("absent", "dangling")]:
        other = first.setdefault(absent.name, absent)
        if other.expected != absent.expected:
            digests, details = (absent.expected, other.expected), {"other": other.stage}
            yield Finding("conflict", absent.stage, absent.name, *digests, details)
