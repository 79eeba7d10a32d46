"""What an audit says of a run besides its inputs: gates, segments, and rows to be wary of."""

from collections.abc import Iterable, Iterator, Sequence

from harness.project.params import flatten
from harness.receipts.findings import Finding
from harness.receipts.frozen import gate_problem, gates_of, segments_of
from harness.receipts.receipt import Receipt
from harness.review.audit.trace import CitedGate, DoubtfulRows, SegmentSummary
from harness.review.scores import section
from harness.review.storage.history import History

_COUNTS = ("truncated", "shared_rows", "repeated_rows", "untrained_turns", "unseen_labels")


def is_gate(receipt: Receipt) -> bool:
    return bool(receipt.gating.gates)


def nearest(ancestors: Iterable[Receipt]) -> list[Receipt]:
    """The first of each stage: behind a frozen training, the same stages come again."""
    first: dict[str, Receipt] = {}
    for receipt in ancestors:
        first.setdefault(receipt.stage, receipt)
    return list(first.values())


def describe_gates(gates: Iterable[Receipt]) -> dict[str, CitedGate]:
    return {gate.stage: CitedGate(gate.id, gate.gating.statuses) for gate in gates}


def describe_segments(
    history: History, receipt: Receipt
) -> tuple[list[SegmentSummary], list[Finding]]:
    described, findings = [], []
    for segment in segments_of(receipt):
        gates = []
        for stage, cited in gates_of(segment).items():
            if (gate := history.receipt(cited)) is None:
                findings.append(Finding("lost-receipt", receipt.stage, stage, cited))
                continue
            gates.append(gate)
            if problem := gate_problem(gate, stage, cited, segment):
                findings.append(Finding("stretch", receipt.stage, stage, cited, problem))
        ran = segment.runtime, section(segment.as_json(), "backends"), describe_gates(gates)
        described.append(SegmentSummary(segment.first, segment.last, *ran))
    return described, findings


def doubtful_rows(receipts: Sequence[Receipt]) -> Iterator[DoubtfulRows]:
    """Counts of rows, and of turns in them, that make a score say less than it seems to."""
    # The stage that splits the data counts unseen labels first, and a score counts them again.
    first = next((receipt for receipt in receipts if "unseen_labels" in receipt.results), None)
    for receipt in receipts:
        validation = section(receipt.results, "validation")
        for kind in _COUNTS if receipt is first else _COUNTS[:-1]:
            counts = flatten(receipt.results.get(kind), kind)
            counts |= flatten(validation.get(kind), f"{kind}.validation") if validation else {}
            for name, rows in counts.items():
                if type(rows) is int and rows > 0:
                    where = name.removeprefix(kind).removesuffix(".rows").removeprefix(".")
                    yield DoubtfulRows(receipt.stage, kind, where, rows)
