"""Keeping receipts by id, so that they outlive reruns, squash merges and dropped experiments."""

from harness.probe.retraining import backed_up_receipts, put_back
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.receipts.findings import Finding
from harness.receipts.graph import in_order
from harness.receipts.receipt import Receipt
from harness.receipts.store import current_paths, keep_receipt
from harness.review.audit.lineage import ancestry
from harness.review.reading import read_or_find
from harness.review.report import Report
from harness.review.storage.history import History, HistoryEntry


def keep(project: Project) -> tuple[list[Receipt], Report]:
    """Keeps the whole chain, or nothing: half a chain would prove nothing later."""
    restored = [Finding("put-back", run.stage, run.stage, run.id) for run in put_back(project)]
    reads = [read_or_find(project, path) for path in current_paths(project)]
    report = Report([read for read in reads if isinstance(read, Finding)], restored)
    chain = {read.id: read for read in reads if isinstance(read, Receipt)}
    if not reads:
        report.findings.append(Finding("no-receipts", "", RECEIPTS))
    if broken := [r for r in chain.values() if not chain.keys() >= {*r.inputs.upstream.values()}]:
        history = History(project, Report(), backed_up_receipts(project))
        for receipt in broken:
            found, lost = ancestry(history, HistoryEntry(receipt))
            chain |= {cited: seen.receipt for cited, seen in found.items()}
            report.findings += lost
    if report.findings:
        return [], report
    ordered = in_order(chain.values())
    for receipt in ordered:
        keep_receipt(project, receipt)
    return ordered, report
