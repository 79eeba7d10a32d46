"""What an audit says of a run besides its digests: names, gates, segments, and doubtful rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from harness.config import BUILT_IN_DATA, TINY
from harness.project.params import flatten
from harness.project.used_params import A_FILE
from harness.receipts.curves import validation_of
from harness.receipts.external_inputs import BASE, ROLES, SPLITS
from harness.receipts.findings import Finding
from harness.receipts.frozen import gate_problem, gates_of, segments_of
from harness.receipts.receipt import Receipt
from harness.receipts.results import BaseName
from harness.review.audit.archive import Receipts
from harness.review.audit.trace import CitedGate, DoubtfulRows, SegmentSummary
from harness.review.report import Report
from harness.review.scores import section

_COUNTS = (
    "truncated",
    "skipped_rows",
    "shared_rows",
    "repeated_rows",
    "untrained_turns",
    "unseen_labels",
)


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
    known: Receipts, receipt: Receipt, report: Report
) -> Iterator[SegmentSummary]:
    findings = report.findings
    for segment in segments_of(receipt):
        gates = []
        for stage, cited in gates_of(segment).items():
            if (seen := known.by_id(cited)) is None:
                findings.append(Finding("lost-receipt", receipt.stage, stage, cited))
                continue
            gates.append(seen.receipt)
            if problem := gate_problem(seen.receipt, stage, cited, segment):
                findings.append(Finding("stretch", receipt.stage, stage, cited, problem))
        ran = segment.runtime, section(segment.as_json(), "backends"), describe_gates(gates)
        yield SegmentSummary(segment.first, segment.last, *ran)


def splits_that_chose(maker: Receipt, run: Receipt) -> list[str]:
    """Those that the run scored, and by whose rows the maker chose its weights."""
    validation = validation_of(maker)
    if not (validation and validation.chose):
        return []
    splits = {"test": run.scoring, "validation": run.scoring.validation}
    return [name for name, s in splits.items() if s and s.scores and s.rows == validation.rows]


def doubtful_rows(receipts: Sequence[Receipt]) -> Iterator[DoubtfulRows]:
    """Counts of rows, and of turns in them, that make a score say less than it seems to."""
    # The stage that splits the data counts unseen labels first, and a score counts them again.
    first = next((receipt for receipt in receipts if receipt.results.get("unseen_labels")), None)
    for receipt in receipts:
        validation = section(receipt.results, "validation")
        for kind in _COUNTS if receipt is first else _COUNTS[:-1]:
            counts = flatten(receipt.results.get(kind), kind)
            counts |= flatten(validation.get(kind), f"{kind}.validation") if validation else {}
            for name, rows in counts.items():
                if type(rows) is int and rows > 0:
                    where = name.removeprefix(kind).removesuffix(".rows").removeprefix(".")
                    yield DoubtfulRows(receipt.stage, kind, where, rows)


def input_names(receipt: Receipt) -> dict[str, str]:
    """By role, as the params or the command gave them. The base's name is under `base`."""
    inputs = receipt.inputs
    config = flatten(inputs.params) | flatten(inputs.config)
    flags = dict(pairwise(part for word in inputs.command for part in word.split("=", 1)))
    roles = (*ROLES, *receipt.roles)
    names = {role: config.get(role) or flags.get(f"--{role}") for role in roles}
    for split in SPLITS:
        if isinstance(share := names[split], float):
            names[split] = f"{share:.1%} of data.train"
        elif names[split] == A_FILE:
            names[split] = None
        elif names[split] == BUILT_IN_DATA:
            names[split] = f"the built-in {BUILT_IN_DATA} data"
    source, base = receipt.scoring.base_source or BaseName(name=None), names.pop(BASE)
    if base == TINY:
        base = f"the {TINY} model with the shapes of {config.get('model.preset')}"
    names["base"] = source.name or base or names.get("base")
    names["revision"] = source.revision or config.get("model.revision")
    return {role: name for role, name in names.items() if isinstance(name, str)}


def main_settings(receipt: Receipt) -> dict[str, Any]:
    """The config's section for this stage, where it has one; otherwise all of the config."""
    config, name = receipt.inputs.config, "export" if receipt.export_check else receipt.stage
    own = section(config, name) or {k: v for k, v in config.items() if k != "runtime"}
    return {key: value for key, value in flatten(own).items() if value not in (None, [], {})}
