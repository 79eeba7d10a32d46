"""Does a score follow from its receipts? This needs no project, so it runs in a bundle too."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from attrs import define, field

from harness.evaluation.text_metrics import is_number
from harness.project.layout import TEST_ROWS
from harness.publish.evidence import Evidence, files_read
from harness.receipts.external_inputs import BASE
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.review.audit.lineage import Tracer
from harness.review.audit.trace import Trace
from harness.review.report import Report
from harness.review.scores import section
from harness.review.storage.history import HistoryEntry


@define
class Checked(Report):
    evidence: Evidence | None = None
    """None if there is too little to go on, which is always a finding."""
    trace: Trace | None = None
    is_bundle: bool = False
    has_signature: bool = False
    signed_by: list[Path] = field(factory=list)
    """Those of the given keys that signed it."""

    @property
    def is_authentic(self) -> bool:
        return bool(self.signed_by) and self.exit_code == 0


def check_chain(evidence: Evidence, checked: Checked) -> Checked:
    """Gives `checked`, with the evidence, its trace and what was found."""
    found = Report()
    tracer = Tracer(evidence, found)
    checked.evidence, checked.trace = evidence, tracer.trace(HistoryEntry(evidence.score))
    for run in (evidence.native, evidence.training):
        if run and run is not evidence.score:
            tracer.trace(HistoryEntry(run))
    if evidence.native is not evidence.score:  # an export launches none of the gated kernels
        of_the_export = Finding("ungated", evidence.score.stage, evidence.score.id)
        found.remarks = [remark for remark in found.remarks if remark != of_the_export]
    for receipt in evidence.ordered:
        found.findings += [*_check_links(evidence, receipt), *_check_gates(receipt)]
    found.findings += _check_claims(evidence)
    for remark in found.remarks:  # their usual advice needs git or DVC
        if remark.kind == "uncommitted":
            remark.details["unnamed"] = True
        elif remark.kind == "not-recomputed" and checked.is_bundle:
            remark.details["bundled"] = True
    checked.add(found)
    return checked


def _check_claims(evidence: Evidence) -> Iterator[Finding]:
    """The adapter, base and rows that a score names have to be those of the rest of the chain."""
    score, native = evidence.score, evidence.native
    runs = [run for run in (score, native, evidence.training) if run]
    bases = [(run, run.training.base.get("weights")) for run in runs]
    bases += [(run, run.inputs.artifacts.get(BASE, {}).get("weights")) for run in runs]
    rows = [(run, run.scoring.rows) for run in (score, native)]
    for cited in evidence.upstream(native) if native.from_dvc else ():
        if TEST_ROWS in cited.outputs and TEST_ROWS in native.inputs.artifacts:
            rows.append((cited, section(section(cited.results, "splits"), "test").get("digest")))
    adapters = [(run, run.scoring.adapter) for run in runs]
    for what, claims in (("the adapter", adapters), ("the base", bases), ("the test split", rows)):
        made = [(run.stage, digest) for run, digest in claims if digest is not None]
        for (stage, ours), (other, theirs) in pairwise(made):
            if ours != theirs:
                yield Finding("conflict", stage, what, ours, theirs, {"other": other})


def _check_links(evidence: Evidence, receipt: Receipt) -> Iterator[Finding]:
    """What a stage read has to be what the receipts that it cites wrote."""
    read = files_read(receipt)
    for cited in evidence.upstream(receipt):
        for name in sorted(read.keys() & cited.outputs.keys()):
            if (ours := read[name]) != (theirs := cited.outputs[name]["sha256"]):
                yield Finding("conflict", receipt.stage, name, ours, theirs, {"other": cited.stage})


def _check_gates(receipt: Receipt) -> Iterator[Finding]:
    """A verdict of `pass` is not taken on trust. A kernel may refuse FP32, and pass in BF16."""
    for name, gate in receipt.gating.gates.items() if receipt.verdict == "pass" else ():
        if gate.status not in ("pass", "refused"):
            yield Finding("gate", receipt.stage, name, "pass", gate.status)
        elif (worst := gate.worst) and not _is_within(worst.value, worst.bound):
            yield Finding("gate", receipt.stage, name, worst.bound, worst.value)


def _is_within(value: Any, bound: Any) -> bool:
    return is_number(value) and is_number(bound) and value <= bound
