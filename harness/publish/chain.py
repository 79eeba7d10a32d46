"""Does a score follow from its receipts? This needs no project, so it runs in a bundle too."""

from collections.abc import Iterator
from typing import Any

from harness.evaluation.text_metrics import is_number
from harness.publish.evidence import Evidence
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.review.audit.lineage import Tracer
from harness.review.audit.trace import Trace
from harness.review.reading import files_of
from harness.review.report import Report
from harness.review.storage.history import HistoryEntry


def check_chain(evidence: Evidence, report: Report, *, bundled: bool = False) -> Trace:
    found = Report()
    tracer = Tracer(evidence, found)
    trace = tracer.trace(HistoryEntry(evidence.score))
    for run in (evidence.native, evidence.training):
        if run and run is not evidence.score:
            tracer.trace(HistoryEntry(run))
    for receipt in evidence.ordered:
        found.findings += [*_check_links(evidence, receipt), *_check_gates(receipt)]
    if (ours := evidence.score.scoring.adapter) != (theirs := evidence.native.scoring.adapter):
        details = {"other": evidence.native.stage}
        found.findings.append(
            Finding("conflict", evidence.score.stage, "the adapter", ours, theirs, details)
        )
    for remark in found.remarks:  # their usual advice needs git or DVC
        if remark.kind == "uncommitted" or (bundled and remark.kind == "not-recomputed"):
            remark.details["unnamed" if remark.kind == "uncommitted" else "bundled"] = True
    report.add(found)
    return trace


def _check_links(evidence: Evidence, receipt: Receipt) -> Iterator[Finding]:
    """What a stage read has to be what the receipts that it cites wrote."""
    read = files_of(receipt).keys() - receipt.outputs.keys()
    for cited in evidence.upstream(receipt):
        for name in sorted(read & cited.outputs.keys()):
            ours, theirs = (x[name]["sha256"] for x in (receipt.inputs.artifacts, cited.outputs))
            if ours != theirs:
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
