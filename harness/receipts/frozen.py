"""Runs that outlive their runtime: a frozen training, and the segments of a resumed one."""

import posixpath
from collections.abc import Iterator

from attrs import evolve

from harness.errors import HarnessError
from harness.identity.canonical import same_value
from harness.project.dvc_yaml import Declaration, Project, is_within
from harness.project.layout import (
    TEST_ROWS,
    TOKENIZER,
    TRAIN_ROWS,
    VALIDATION_ROWS,
    VALIDATION_SHARE,
)
from harness.project.params import flatten
from harness.receipts.curves import was_chosen_on_validation
from harness.receipts.external_inputs import BASE, PLAN, SPLITS, external_roles
from harness.receipts.findings import Finding
from harness.receipts.graph import walk
from harness.receipts.receipt import Receipt
from harness.receipts.results import Segment
from harness.receipts.store import find_cited, find_kept, read_if_intact

TINY_MODEL = "artifacts/build"
SAME_BITS = ("train.ranks", "train.checkpoint_every", "train.memory_gib", "train.shard_base")
"""The params that change no bit: neither a frozen training nor a checkpoint depends on them."""
_THROUGH_THE_ROWS = {
    *SPLITS,
    *(f"data.{key}" for key in ("text", "labels", "prompt", "completion")),
    *(f"data.{key}" for key in ("encoding", "skip_bad_rows")),
}


def is_frozen_training(project: Project, receipt: Receipt) -> bool:
    """Frozen, and a maker of weights. A frozen gate or score has to hold like any other."""
    declared = project.stages.get(receipt.stage)
    return (
        bool(declared and declared.frozen and receipt.from_dvc)
        and "gates" not in receipt.results
        and any("weights" in digests for digests in receipt.outputs.values())
    )


def is_runtime_param(name: str) -> bool:
    """Is it a param that says where and with what a run is done, and not what is done?"""
    return name.startswith(("runtime.", "kernels.")) or name in SAME_BITS


def judge_frozen(receipt: Receipt, declared: Declaration, finding: Finding) -> Finding:
    """What made the weights has to be as it was; the code and the machine may move on."""
    if _may_move_on(receipt, declared, finding):
        return evolve(finding, kind="frozen", details=finding.details | {"of": finding.kind})
    if finding.kind == "source":  # it is a part of a model, which no flag may excuse as stale
        finding = evolve(finding, kind="artifact" if finding.found else "absent")
    if finding.kind in ("param", "command", "artifact", "absent", "unrecorded"):
        own = is_within(finding.name, declared.outs)
        return evolve(finding, details=finding.details | {"frozen": True, "output": own})
    return finding


def remedy(finding: Finding) -> str:
    again = f"`dvc unfreeze {finding.stage}` to run it again"
    if finding.kind == "unkept":
        return (
            "run `harness keep`, which brings it back from git's history; "
            f"if it was never committed, {again}"
        )
    if finding.kind == "kept-failed":
        return again
    if finding.kind == "unrecorded" and finding.details.get("output"):
        return f"{finding.stage} is frozen: take that out of its outs and the plots, or {again}"
    if finding.details.get("output"):
        return f"{finding.stage} is frozen: check it out again from DVC or git, or {again}"
    return f"{finding.stage} is frozen, and its weights came of that: put it back, or {again}"


def _may_move_on(receipt: Receipt, declared: Declaration, finding: Finding) -> bool:
    name = finding.name
    if finding.kind == "param":
        return _param_may_move(receipt, finding)
    is_source = finding.kind == "source" or finding.details.get("source")
    if is_source and not _is_of_a_model(receipt, name):
        return True
    if is_within(name, declared.outs):
        return False
    # Beside a pretrained base, the tiny model is only the proxy model that the gates run on.
    unused = BASE in receipt.inputs.artifacts and is_within(name, [TINY_MODEL, TOKENIZER])
    return unused or _is_held_out(receipt, name) or name == PLAN


def _is_held_out(receipt: Receipt, name: str) -> bool:
    """Validation rows that chose the weights had a part in making them."""
    read = receipt.inputs.artifacts
    chose = was_chosen_on_validation(receipt) and name in read
    of_validation = name in (VALIDATION_ROWS, VALIDATION_SHARE)
    return TRAIN_ROWS in read and (name == TEST_ROWS or (of_validation and not chose))


def _is_of_a_model(receipt: Receipt, name: str) -> bool:
    """A template, or code that comes with weights, is a source only by its suffix."""
    folders = {
        posixpath.dirname(file)
        for file, digests in receipt.inputs.artifacts.items()
        if "weights" in digests and digests.get("outside") is not True
    }
    beside = posixpath.dirname(name) in folders or is_within(name, folders)
    return beside or name.lower().endswith(".jinja")


def _param_may_move(receipt: Receipt, finding: Finding) -> bool:
    name, inputs = finding.name, receipt.inputs
    config = flatten(inputs.config)
    # These act on the weights only through an input, which is checked by its content.
    indirect = set(external_roles(receipt))
    if TRAIN_ROWS in inputs.artifacts:
        indirect |= _THROUGH_THE_ROWS
        if not was_chosen_on_validation(receipt):
            indirect.add("train.validate_every")  # looking changes no bit
        if finding.expected is not None and finding.found is not None:
            indirect.add("data.messages")  # whether it is set also chooses the format
    if BASE in inputs.artifacts:
        indirect |= {"model.revision", "model.preset", "model.seed"}
    default_written_out = (
        name in config
        and name not in flatten(inputs.params)
        and same_value(config[name], finding.found)
    )
    return is_runtime_param(name) or name in indirect or default_written_out


def ancestors_cited(project: Project, receipt: Receipt) -> dict[tuple[str, str], Receipt | None]:
    """By stage and id, each receipt that it rests on: None where that is not to be had."""
    start = receipt.inputs.upstream.items()
    found = walk(start, lambda key: find_cited(project, *key), lambda r: r.inputs.upstream.items())
    return dict(found)


def check_kept_chain(project: Project, receipt: Receipt) -> Iterator[Finding]:
    for (stage, cited), ancestor in ancestors_cited(project, receipt).items():
        if ancestor is None or ancestor.verdict != "pass":
            kind = "kept-failed" if ancestor else "unkept"
            yield Finding(kind, receipt.stage, stage, cited, details={"frozen": True})


def require_kept(project: Project, stage: str) -> None:
    """Before a receipt is replaced: no frozen stage may lose what it rests on."""
    for declared in project.stages.values():
        receipt = read_if_intact(project.receipt_path(declared.name)) if declared.frozen else None
        if receipt is None or not is_frozen_training(project, receipt):
            continue
        for (name, cited), ancestor in ancestors_cited(project, receipt).items():
            if name == stage and ancestor and not find_kept(project, cited):
                raise HarnessError(
                    f"refused: {declared.name} is frozen, and rests on the receipt of {stage} "
                    "that this run would replace; run `harness keep`, then `dvc repro` again"
                )


def segments_of(receipt: Receipt) -> list[Segment]:
    return [segment for segment in receipt.training.segments or () if not segment.malformed]


def gates_of(segment: Segment) -> dict[str, str]:
    return {stage: str(cited) for stage, cited in segment.gates.items()}


def is_repeatable(receipt: Receipt) -> bool:
    return receipt.training.repeatable is not False


def check_segments(project: Project, receipt: Receipt) -> Iterator[Finding]:
    for segment in segments_of(receipt):
        if not segment.gates:
            yield Finding("stretch", receipt.stage, "gates", None, f"{_steps(segment)} no gate")
        for stage, cited in gates_of(segment).items():
            if problem := gate_problem(find_cited(project, stage, cited), stage, cited, segment):
                yield Finding("stretch", receipt.stage, stage, cited, problem)


def gate_problem(gate: Receipt | None, stage: str, cited: str, segment: Segment) -> str | None:
    which = f"{_steps(segment)} {stage} {cited[:8]}, which"
    if gate is None:
        return f"{which} is not intact in receipts/kept"
    if gate.verdict != "pass":
        return f"{which} failed"
    ran_on, gated_on = flatten(segment.runtime), flatten(gate.inputs.runtime)
    if any(not same_value(ran_on[key], gated_on[key]) for key in ran_on.keys() & gated_on.keys()):
        return f"{which} passed on another runtime"
    return None


def _steps(segment: Segment) -> str:
    return f"its steps {segment.first} to {segment.last} ran under"
