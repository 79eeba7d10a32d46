"""From a score to what made it, and from an adapter to its scores."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attrs import define, field

from harness.errors import UsageError
from harness.identity.adapter import ADAPTER_WEIGHTS, is_adapter
from harness.identity.artifacts import (
    adapter_folder,
    digest_bytes,
    has_weights,
    identify,
    identify_tensors,
)
from harness.identity.export import exported_files
from harness.identity.weights import digest_weights
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.receipts.store import AdapterMetadata, adapters_made
from harness.review.audit.archive import ProjectArchive
from harness.review.audit.lineage import Tracer, summarise
from harness.review.audit.seeds import group_by_seed
from harness.review.audit.trace import RunSummary, SeedGroup, Trace
from harness.review.diff.effects import is_unexplained, unexplained
from harness.review.reading import read_or_find, with_other_line_endings
from harness.review.report import Report
from harness.review.scores import is_score
from harness.review.storage.fetch import open_fetcher
from harness.review.storage.history import DIGEST_PREFIX, History, HistoryEntry, Searched

MOST_TRACED = 3
Entries = list[HistoryEntry]


@define
class Audit(Report):
    traces: list[Trace] = field(factory=list)
    """The runs that the target is, or that made it, in full."""
    others: list[RunSummary] = field(factory=list)
    """Further such runs, and the scores that came of the target, in brief."""
    groups: list[SeedGroup] = field(factory=list)
    """Without a target: the runs that differ only in their seeds."""
    searched: Searched = field(init=False)


def audit(project: Project, target: str | None) -> Audit:
    report = Audit()
    history = History(project, report)
    report.searched = history.searched()
    known = functools.cache(history.receipt)
    if target is None:
        scores = history.scores()
        report.others = [summarise(seen, known) for seen in scores]
        report.groups = group_by_seed((seen.receipt for seen in scores), known)
        if not (report.searched.current or report.searched.kept or report.searched.in_git):
            report.findings.append(Finding("no-receipts", "", RECEIPTS))
        return report
    runs, users = resolve(project, history, target)
    traced = {seen.receipt.id: seen for seen in runs[:MOST_TRACED]}
    with open_fetcher(history.git) as fetcher:
        tracer = Tracer(ProjectArchive(history, fetcher), report)
        report.traces = list(map(tracer.trace, traced.values()))
    rest = {seen.receipt.id: seen for seen in (*runs, *users) if seen.receipt.id not in traced}
    report.others = [summarise(seen, known) for seen in rest.values()]
    for seen in traced.values():
        report.remarks += _other_outcomes(history, seen.receipt)
    return report


def resolve(project: Project, history: History, target: str) -> tuple[Entries, Entries]:
    """The runs that the target is or that made it, and the scores that rest on it."""
    path, report = Path(target), history.report
    if _looks_like_receipt(path):
        read = read_or_find(project, path)
        if isinstance(read, Finding):
            report.findings += [] if read in report.findings else [read]
            return [], []
        runs = [history.by_id(read.id) or HistoryEntry(read)]
        return runs, _scores_of(history, runs) + _served(history, runs)
    if (exports := _match_export(history, path)) or exported_files(path):
        if not exports:
            report.findings.append(Finding("unknown", "", target))
        return exports, _served(history, exports)
    for digest in _digests(history, target):
        if (folder := adapter_folder(path)) and history.containing(digest):
            return _match_folder(history, digest, folder)
        runs, users = _match(history, digest)
        checks = [check for seen in runs if (check := seen.receipt.export_check)]
        if runs and len(checks) == len(runs):
            if part := checks[0].part_with(digest):
                stage = runs[0].receipt.stage
                report.findings.append(Finding("export-part", stage, target, found=part))
                return [], []
            return runs, _served(history, runs)
        if runs or users:
            return runs, users
    if is_adapter(path) and (path / ADAPTER_WEIGHTS).exists():
        weights = digest_weights(path / ADAPTER_WEIGHTS)
        # The scores belong to the whole adapter, and this is not it.
        if runs := [s for s in history.containing(weights) if _among(weights, s.receipt.outputs)]:
            made, this = adapters_made(runs[0].receipt), identify_tensors(path)["adapter"]
            stage, whole = runs[0].receipt.stage, next(iter(made), None)
            report.findings.append(Finding("near-match", stage, target, whole, this))
            return runs, []
    report.findings.append(Finding("unsearched" if history.git.shallow else "unknown", "", target))
    return [], []


def _match_export(history: History, path: Path) -> Entries:
    """By bytes, for the tensors of a `peft` export may be those of the adapter."""
    is_weights = path.is_file() and path.suffix == ".safetensors"
    if not (is_weights or exported_files(path)) or not history.containing("export_check"):
        return []
    digest = digest_bytes(path)
    return [
        seen
        for seen in history.containing(digest)
        if (check := seen.receipt.export_check)
        and (digest == check.folder or _among(digest, check.files))
    ]


def _served(history: History, runs: Entries) -> Entries:
    """What was observed at servers, of those runs that are exports."""
    exports = [seen.receipt.id for seen in runs if seen.receipt.export_check]
    return [
        seen for one in exports for seen in history.containing(one) if seen.receipt.server_check
    ]


def _looks_like_receipt(path: Path) -> bool:
    if not path.is_file() or path.suffix == ".safetensors":
        return False
    with path.open("rb") as stream:
        text = stream.read(1 << 20).replace(b"\0", b"")
    in_place = path.absolute().parent.name == RECEIPTS
    return in_place or b"in-toto.io/Statement" in text


def _digests(history: History, target: str) -> list[str]:
    """What the target may be recorded as, the most telling first."""
    path = Path(target)
    if is_adapter(path):
        return [identify_tensors(path)["adapter"]]
    if has_weights(path):
        digests = identify_tensors(path)
        return [digests[kind] for kind in ("adapter", "weights") if kind in digests][:1]
    if path.exists() or path.is_symlink():
        return [identify(path)["sha256"], *sorted(with_other_line_endings(path))]
    if prefix := DIGEST_PREFIX.fullmatch(target):
        return [digest] if (digest := history.expand(prefix[1].lower())) else []
    raise UsageError(f"{target} is no file or folder, nor six or more hex digits of a digest")


def _match(history: History, digest: str) -> tuple[Entries, Entries]:
    mentions = history.containing(digest)
    named = [seen for seen in mentions if digest in (seen.receipt.id, seen.receipt.input_id)]
    made = [seen for seen in mentions if _among(digest, seen.receipt.outputs)]
    if named or any(digest in adapters_made(seen.receipt) for seen in made):
        return named or made, _scores_of(history, named or made, None if named else digest)
    return made or mentions, [seen for seen in mentions if is_score(seen.receipt)]


def _match_folder(history: History, adapter: str, folder: Path) -> tuple[Entries, Entries]:
    metadata, mentions = AdapterMetadata.of_folder(folder), history.containing(adapter)
    own, report = _agreeing(history, adapter, [metadata]), history.report
    made = [seen for seen in own or mentions if adapter in adapters_made(seen.receipt)]
    if not own:
        stage, details = (made or mentions)[0].receipt.stage, {"meaning": True}
        report.findings.append(Finding("near-match", stage, str(folder), adapter, adapter, details))
    for seen in () if metadata.tokenizer else own:
        if AdapterMetadata.in_receipt(seen.receipt, adapter).tokenizer:
            report.remarks.append(Finding("no-tokenizer", seen.receipt.stage, str(folder)))
    return made or own, [seen for seen in own if is_score(seen.receipt)]


def _among(digest: str, files: Mapping[str, Mapping[str, Any]]) -> bool:
    return any(digest in digests.values() for digests in files.values())


def _scores_of(history: History, runs: Entries, only: str | None = None) -> Entries:
    """Of the adapters that these runs made, with the notes and tokenizers that they gave them."""
    known: dict[str, list[AdapterMetadata]] = {}
    for receipt in (seen.receipt for seen in runs):
        for adapter in adapters_made(receipt):
            known.setdefault(adapter, []).append(AdapterMetadata.in_receipt(receipt, adapter))
    return [
        seen
        for adapter in ([only] if only else known)
        for seen in _agreeing(history, adapter, known[adapter])
        if is_score(seen.receipt)
    ]


def _agreeing(history: History, adapter: str, known: list[AdapterMetadata]) -> Entries:
    agreeing = []
    for seen in history.containing(adapter):
        receipt = seen.receipt
        verdicts = set(map(AdapterMetadata.in_receipt(receipt, adapter).agrees_with, known))
        if verdicts != {False}:
            agreeing.append(seen)
        if True not in verdicts and is_score(receipt):
            kind = "note-unchecked" if None in verdicts else "other-note"
            history.report.remarks.append(Finding(kind, receipt.stage, "id", found=receipt.id))
    return agreeing


def _other_outcomes(history: History, receipt: Receipt) -> Iterator[Finding]:
    for seen in history.containing(receipt.input_id):
        if seen.receipt.input_id == receipt.input_id and is_unexplained(receipt, seen.receipt):
            yield unexplained(receipt, "id", receipt.id, seen.receipt.id)
