"""Everything behind one receipt."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from attrs import asdict, frozen

from harness.errors import HarnessError
from harness.project.layout import PREDICTIONS, REFERENCE, TOKENIZER, VALIDATION_SHARE
from harness.receipts.base_format import TRAINED_ON
from harness.receipts.checks import check_verdict
from harness.receipts.curves import validation_of
from harness.receipts.external_inputs import BASE, SPLITS, identity_of
from harness.receipts.findings import Finding
from harness.receipts.graph import LookUp, ancestors, in_order
from harness.receipts.omissions import omissions
from harness.receipts.portable import portable_version
from harness.receipts.receipt import Receipt
from harness.receipts.results import SplitScores
from harness.receipts.store import AdapterMetadata, adapters_made, has_made
from harness.review import scores
from harness.review.audit import run_details
from harness.review.audit.archive import Archive, Receipts
from harness.review.audit.run_details import describe_gates, input_names, is_gate, nearest
from harness.review.audit.trace import Ancestor, Artifact, RunName, RunSummary, Trace, Training
from harness.review.reading import files_of
from harness.review.report import Report
from harness.review.scores import section
from harness.review.storage.history import HistoryEntry


def _adapter_of(receipt: Receipt) -> tuple[str | None, bool]:
    """Its digest, and whether the run itself reported it; otherwise it was only declared."""
    if (reported := receipt.scoring.adapter) is not None:
        return reported, True
    if made := adapters_made(receipt):
        return made[0], True
    given = {str(d["adapter"]) for d in receipt.inputs.artifacts.values() if "adapter" in d}
    return (" ".join(sorted(given)) or None), False


def summarise(seen: HistoryEntry, known: LookUp) -> RunSummary:
    receipt = seen.receipt
    adapter, observed = _adapter_of(receipt)
    return RunSummary(
        stage=receipt.stage,
        id=receipt.id,
        verdict=receipt.verdict,
        adapter=adapter,
        adapter_observed=observed,
        scores=receipt.scoring.heads,
        validation=scores.validation_scores(receipt),
        metrics=scores.figures(receipt),
        gated=_gated(receipt, known),
        current=seen.current,
        kept=seen.kept,
        commit=seen.commit,
        date=seen.date,
        experiment=seen.experiment,
        export_check=receipt.export_check,
        server_check=receipt.server_check,
    )


def _gated(receipt: Receipt, known: LookUp) -> bool | None:
    """Has a gate passed among its ancestors? None if a lost receipt may have been one."""
    lost = False
    for ancestor in ancestors(receipt, known):
        if ancestor and vouches_for(ancestor, receipt):
            return True
        lost |= ancestor is None
    return None if lost else False


def vouches_for(gate: Receipt, run: Receipt) -> bool:
    """A gate says nothing of another device, or of other bytes of a package."""
    ours, theirs = gate.inputs.runtime, run.inputs.runtime
    devices = {str(ours.get("device")), str(theirs.get("device"))} - {"unobserved"}
    packages, others = section(ours, "packages"), section(theirs, "packages")
    return (
        gate.verdict == "pass"
        and "pass" in gate.gating.statuses.values()
        and len(devices) <= 1
        and all(packages[name] == others[name] for name in packages.keys() & others.keys())
    )


def ancestry(
    history: Receipts, start: HistoryEntry
) -> tuple[dict[str, HistoryEntry], list[Finding]]:
    """The receipt and all that it cites, by id; and those that could not be found."""

    def find(wanted: str) -> Receipt | None:
        return seen.receipt if (seen := history.by_id(wanted)) else None

    cited = filter(None, ancestors(start.receipt, find))
    found = {start.receipt.id: start} | {r.id: seen for r in cited if (seen := history.by_id(r.id))}
    lost: dict[str, Finding] = {}
    for receipt in (seen.receipt for seen in found.values()):
        for stage, id_ in receipt.inputs.upstream.items():
            if id_ not in found:
                lost.setdefault(id_, Finding("lost-receipt", receipt.stage, stage, id_))
    return found, list(lost.values())


@frozen
class Tracer:
    archive: Archive
    report: Report

    def trace(self, start: HistoryEntry) -> Trace:
        chain, lost = ancestry(self.archive, start)
        receipt, cited = start.receipt, [seen.receipt for seen in chain.values()]
        summary = summarise(start, {ancestor.id: ancestor for ancestor in cited}.get)
        made_by = self._maker(receipt, summary.adapter, chain)
        if made_by and made_by.receipt.id not in chain:
            more, more_lost = ancestry(self.archive, made_by)
            chain, lost = more | chain, lost + more_lost
        ordered = [chain[r.id] for r in in_order(seen.receipt for seen in chain.values())]
        stages = [self._stage(seen, start.commit) for seen in ordered]
        self.report.findings += [*lost, *self._problems(start, cited)]
        if summary.gated is False and (summary.adapter or scores.is_score(receipt)):
            self.report.remarks.append(Finding("ungated", receipt.stage, receipt.id))
        own = next(stage for stage in stages if stage.id == receipt.id)
        workers = [receipt] if made_by in (None, start) else [made_by.receipt, receipt]
        near = in_order(nearest(cited))
        self.report.remarks += [remark for seen in ordered for remark in omissions(seen.receipt)]
        users_files = {name: d for one in near for name, d in _data(one).items() if name in SPLITS}
        return Trace(
            **asdict(summary, recurse=False, filter=lambda one, _: one.init),
            made_by=RunName(made_by.receipt.stage, made_by.receipt.id) if made_by else None,
            base=_base(receipt),
            trained_on="nf4" if receipt.scoring.install.get(TRAINED_ON) == "nf4" else None,
            data=users_files | {k: v for w in workers for k, v in _data(w).items()},
            names={k: v for one in (*near, receipt) for k, v in input_names(one).items()},
            commands={worker.stage: worker.inputs.command for worker in workers},
            settings={worker.stage: run_details.main_settings(worker) for worker in workers},
            runtime=receipt.inputs.runtime,
            families={w.stage: name for w in workers if (name := w.training.family)},
            backends={w.stage: b for w in workers if (b := section(w.results, "backends"))},
            gates={gate.stage: gate.gating.statuses for gate in near if is_gate(gate)},
            gate_ids={gate.stage: gate.id for gate in near if is_gate(gate)},
            training=self._training(made_by, receipt) if made_by else None,
            format=receipt.training.format,
            doubtful_rows=list(run_details.doubtful_rows(near)),
            code=self.archive.describe(own.code) if own.code else None,
            recorded_in=self.archive.describe(start.commit) if start.commit else None,
            lineage=stages,
        )

    def _training(self, maker: HistoryEntry, run: Receipt) -> Training:
        validation = validation_of(maker.receipt)
        chosen_on = run_details.splits_that_chose(maker.receipt, run)
        if "test" in chosen_on:
            self.report.remarks.append(Finding("chosen-on-test", run.stage, "rows"))
        near = nearest(seen.receipt for seen in ancestry(self.archive, maker)[0].values())
        return Training(
            runtime=maker.receipt.inputs.runtime,
            gates=describe_gates(filter(is_gate, in_order(near))),
            segments=list(run_details.describe_segments(self.archive, maker.receipt, self.report)),
            portable=portable_version(maker.receipt),
            steps=maker.receipt.training.steps if validation else None,
            validation=validation,
            chosen_on=chosen_on or None,
        )

    def _maker(
        self, receipt: Receipt, adapter: str | None, chain: Mapping[str, HistoryEntry]
    ) -> HistoryEntry | None:
        if adapter is None:
            return None
        metadata = AdapterMetadata.in_receipt(receipt, adapter)

        def first(entries: Iterable[HistoryEntry]) -> HistoryEntry | None:
            return next((s for s in entries if has_made(s.receipt, adapter, metadata)), None)

        return first(chain.values()) or first(self.archive.containing(adapter))

    def _stage(self, seen: HistoryEntry, likely: str | None) -> Ancestor:
        receipt = seen.receipt
        code, never = self.archive.find_code(seen, likely)
        if receipt.committable_sources and not code:
            remark = Finding("uncommitted", receipt.stage, "sources", details={"files": never})
            self.report.remarks.append(remark)
        files = {
            name: Artifact(d["sha256"], self.archive.whereabouts(seen, name, d["sha256"]))
            for name, d in files_of(receipt).items()
        }
        return Ancestor(
            stage=receipt.stage,
            id=receipt.id,
            verdict=receipt.verdict,
            upstream=receipt.inputs.upstream,
            runtime=receipt.inputs.runtime,
            sources=len(receipt.inputs.sources),
            imports=receipt.inputs.declaration.get("imports"),
            code=code,
            artifacts=files,
        )

    def _problems(self, start: HistoryEntry, cited: list[Receipt]) -> Iterator[Finding]:
        receipt = start.receipt
        for ancestor in cited:
            yield from check_verdict(ancestor)
        yield from scores.check_identities(receipt)
        self.report.remarks += scores.not_rechecked(receipt)
        for prefix, split in scores.splits(receipt).items():
            if split.heads:
                yield from self._recompute(start, split, prefix)

    def _recompute(self, seen: HistoryEntry, split: SplitScores, prefix: str) -> Iterator[Finding]:
        receipt, name = seen.receipt, scores.predictions_name(seen.receipt, split)
        try:
            path = name and self.archive.find_file(seen, name, receipt.outputs[name]["sha256"])
            if name and path:
                rows = scores.read_predictions(path, name)
                yield from scores.check_scores(receipt.stage, split, rows, prefix)
                return
        except HarnessError as error:
            yield Finding("unreadable", receipt.stage, str(name), found=str(error))
        self.report.remarks.append(
            Finding("not-recomputed", receipt.stage, f"{prefix}scores", name)
        )


def _base(receipt: Receipt) -> dict[str, Any]:
    """As reported; or else the weights among its inputs that are not an adapter's."""
    inputs = receipt.inputs.artifacts
    adapters = {_folder(name) for name, digests in inputs.items() if "adapter" in digests} - {"."}
    external = {kind: digest for kind, digest in inputs.get(BASE, {}).items() if kind != "outside"}
    weights = {
        name: digests["weights"]
        for name, digests in inputs.items()
        if "weights" in digests and "adapter" not in digests and _folder(name) not in adapters
    }
    return receipt.training.base or external or weights


def _data(receipt: Receipt) -> dict[str, Any]:
    """The inputs that are not part of a model's folder."""
    inputs = receipt.inputs.artifacts
    models = {_folder(name) for name, digests in inputs.items() if "weights" in digests} - {"."}
    # A pretrained base has its own tokenizer, and a training reports its validation rows itself.
    no_data = ["checkpoint", VALIDATION_SHARE, *([TOKENIZER] if BASE in inputs else [])]
    if receipt.export_check or receipt.server_check:
        no_data += [PREDICTIONS, REFERENCE]
    return {
        name: identity_of(digests)
        for name, digests in inputs.items()
        if "weights" not in digests and _folder(name) not in models and name not in no_data
    }


def _folder(name: str) -> str:
    return str(PurePosixPath(name).parent)
