"""Does the evidence meet a policy? A rule is met, unmet, or cannot be checked."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from harness.config import GENERIC
from harness.config.kernels import Kernel
from harness.project.layout import TRAIN_ROWS
from harness.publish.chain import Checked
from harness.publish.evidence import Evidence
from harness.publish.figures import figures_of, hub_base
from harness.publish.policy import DIGEST, Policy
from harness.receipts.curves import was_chosen_on_validation
from harness.receipts.findings import Finding
from harness.receipts.frozen import gates_of, segments_of
from harness.receipts.receipt import Receipt
from harness.review.audit.lineage import vouches_for
from harness.review.audit.run_details import is_gate
from harness.review.scores import section

UNMET, UNCHECKED = "unmet", "unchecked"


def check_policy(policy: Policy, checked: Checked) -> list[Finding]:
    if (evidence := checked.evidence) is None:
        return [_finding(UNCHECKED, rule, "no-evidence") for rule in policy.rules]
    findings = [finding for name in policy.gates for finding in _check_gate(evidence, name)]
    if policy.signed_by and not {*policy.keys} & {*checked.signed_by}:
        why = "other-key" if checked.has_signature else "unsigned"
        findings.insert(0, _finding(UNMET, "signed_by", why, list(policy.signed_by)))
    if policy.base:
        findings += _check_base(evidence, policy.base)
    if policy.base or policy.base_format:  # the same files quantised are another base
        held = "nf4" if "nf4" in evidence.native.scoring.base else "bf16"
        findings += _compare("base_format", policy.base_format or "bf16", held)
    if policy.test_rows:
        findings += _compare("test_rows", policy.test_rows, evidence.score.scoring.rows)
    if policy.no_shared_rows:
        findings += _check_shared_rows(evidence)
    findings += _check_scores(evidence, policy, checked)
    if policy.committed:
        findings += _check_committed(evidence)
    return findings


def _finding(kind: str, rule: str, why: str, expected: Any = None, found: Any = None) -> Finding:
    return Finding(kind, "", rule, expected, found, {"why": why})


def _compare(rule: str, expected: str, found: Any) -> Iterator[Finding]:
    if found is None:
        yield _finding(UNCHECKED, rule, "unrecorded", expected)
    elif found != expected:
        yield _finding(UNMET, rule, "other", expected, found)


def _check_gate(evidence: Evidence, name: str) -> Iterator[Finding]:
    """`name` is a stage, a gate, or a gate with its back end. Each run has to have passed it."""
    runs = list(filter(None, (evidence.training, evidence.native)))
    is_of_kernels = name.partition("/")[0] in get_args(Kernel) or any(
        receipt.stage == name for receipt in evidence.ordered
    )
    if is_of_kernels and any(run.training.family == GENERIC for run in runs):
        yield _finding(UNMET, "gates", GENERIC, name)
        return
    for stage, gates in (group for run in runs for group in _gates_behind(evidence, run)):
        statuses = [
            status
            for gate in gates
            for title, status in gate.gating.statuses.items()
            if gate.stage == name or f"{title}/".startswith(f"{name}/")
        ]
        if "pass" not in statuses or any(x not in ("pass", "refused") for x in statuses):
            yield _finding(UNMET, "gates", "not-passed", name, stage)
            return
    if evidence.training is None:
        yield _finding(UNCHECKED, "gates", "no-training", name)


def _gates_behind(evidence: Evidence, run: Receipt) -> Iterator[tuple[str, list[Receipt]]]:
    cited = filter(is_gate, evidence.upstream(run))
    yield run.stage, [gate for gate in cited if vouches_for(gate, run)]
    for segment in segments_of(run):
        steps = f"steps {segment.first} to {segment.last} of {run.stage}"
        yield steps, evidence.among(gates_of(segment).values())


def _check_base(evidence: Evidence, wanted: str) -> Iterator[Finding]:
    if DIGEST.fullmatch(wanted):
        yield from _compare("base", wanted, evidence.native.scoring.base.get("weights"))
    elif named := hub_base(evidence):
        name, _, commit = wanted.partition("@")
        if commit and name == named[0] and not re.fullmatch("[0-9a-f]{40}", named[1]):
            yield _finding(UNCHECKED, "base", "no-commit", wanted, named[1])
        else:
            yield from _compare("base", wanted, "@".join(named) if commit else named[0])
    else:
        yield _finding(UNCHECKED, "base", "not-from-the-hub", wanted)


def _check_shared_rows(evidence: Evidence) -> Iterator[Finding]:
    """Validation rows that chose the adapter had a part in training too."""
    counts, training = _shared_rows(evidence), evidence.training
    chose = bool(training and was_chosen_on_validation(training))
    for split in ("train", "validation") if chose else ("train",):
        if type(rows := counts.get(split)) is not int:
            yield _finding(UNCHECKED, "no_shared_rows", "not-counted", found=split)
        elif rows:
            yield _finding(UNMET, "no_shared_rows", "shared", split, rows)


def _shared_rows(evidence: Evidence) -> dict[str, Any]:
    """Only a count of the very rows that were scored, against those that trained, will do."""
    if (training := evidence.training) is None or TRAIN_ROWS not in training.inputs.artifacts:
        return {}
    trained_on = training.inputs.artifacts[TRAIN_ROWS].get("sha256")
    for receipt in evidence.upstream(evidence.native):
        splits = section(receipt.results, "splits")
        written = (x.outputs.get(TRAIN_ROWS, {}) for x in (receipt, *evidence.upstream(receipt)))
        is_of_the_test = section(splits, "test").get("digest", "") == evidence.score.scoring.rows
        if is_of_the_test and any(file.get("sha256", "") == trained_on for file in written):
            counts = section(section(receipt.results, "shared_rows"), "test")
            seen = training.training.validation
            is_stale = seen and seen.rows != section(splits, "validation").get("digest")
            return counts | {"validation": None} if is_stale else counts
    return {}


def _check_scores(evidence: Evidence, policy: Policy, checked: Checked) -> Iterator[Finding]:
    score = evidence.score
    known = {f"{x.head}.{x.name}": x for x in figures_of(score) if x.split == "test"}
    on_trust = {
        remark.name
        for remark in checked.remarks
        if remark.stage == score.stage and remark.kind in ("not-recomputed", "metric-unchecked")
    }
    for rule, bounds in (("min_score", policy.min_score), ("max_score", policy.max_score)):
        for name, bound in bounds.items():
            where, figure = f"{rule}.{name}", known.get(name)
            if figure is None:
                yield _finding(UNCHECKED, where, "no-such-figure", bound, list(known))
            elif figure.value < bound if rule == "min_score" else figure.value > bound:
                yield _finding(UNMET, where, "beyond", bound, figure.value)
            elif on_trust & {"scores", figure.name} and not policy.allow_recorded_scores:
                yield _finding(UNCHECKED, where, "not-recomputed", bound, figure.value)


def _check_committed(evidence: Evidence) -> Iterator[Finding]:
    if loose := evidence.uncommitted:
        yield _finding(UNMET, "committed", "uncommitted", found=loose)
    unseen = [
        receipt.stage
        for receipt in evidence.ordered
        if receipt.omitted.get("code") or (receipt.from_harness_run and not receipt.inputs.sources)
    ]
    if unseen or not evidence.with_code:
        yield _finding(UNCHECKED, "committed", "no-sources", found=unseen or [evidence.score.stage])
