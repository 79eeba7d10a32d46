"""What an audit says of a run besides its inputs: gates, stretches, and rows to be wary of."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from harness.project.params import flatten
from harness.receipts.findings import Finding
from harness.receipts.frozen import gate_problem, gates_of, stretches_of
from harness.receipts.receipt import Receipt
from harness.review.scores import section
from harness.review.storage.history import History

_COUNTS = ("truncated", "shared_rows", "repeated_rows", "untrained_turns", "unseen_labels")


def is_gate(receipt: Receipt) -> bool:
    return bool(section(receipt.results, "gates"))


def gate_statuses(receipt: Receipt) -> dict[str, Any]:
    gates = section(receipt.results, "gates")
    return {name: section(gates, name).get("status") for name in gates}


def nearest(ancestors: Iterable[Receipt]) -> list[Receipt]:
    """The first of each stage: behind a frozen training, the same stages come again."""
    first: dict[str, Receipt] = {}
    for receipt in ancestors:
        first.setdefault(receipt.stage, receipt)
    return list(first.values())


def describe_gates(gates: Iterable[Receipt]) -> dict[str, Any]:
    return {gate.stage: {"id": gate.id, "statuses": gate_statuses(gate)} for gate in gates}


def describe_stretches(
    history: History, receipt: Receipt
) -> tuple[list[dict[str, Any]], list[Finding]]:
    described, findings = [], []
    for stretch in stretches_of(receipt):
        gates = []
        for stage, cited in gates_of(stretch).items():
            if (seen := history.by_id(cited)) is None:
                findings.append(Finding("lost-receipt", receipt.stage, stage, cited))
                continue
            gates.append(seen.receipt)
            if problem := gate_problem(seen.receipt, stage, cited, stretch):
                findings.append(Finding("stretch", receipt.stage, stage, cited, problem))
        steps = {key: stretch.get(key) for key in ("first", "last")}
        ran = {key: section(stretch, key) for key in ("runtime", "backends")}
        described.append(steps | ran | {"gates": describe_gates(gates)})
    return described, findings


def doubtful_rows(receipts: Sequence[Receipt]) -> Iterator[dict[str, Any]]:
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
                    yield {"stage": receipt.stage, "kind": kind, "where": where, "rows": rows}
