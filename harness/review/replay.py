"""Running a revision's stages again, in a scratch checkout, and comparing the bits."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from attrs import define, field, frozen

from harness.errors import UsageError
from harness.identity.canonical import same_value
from harness.receipts.finding import Finding
from harness.receipts.frozen import is_finished, is_repeatable
from harness.receipts.project import RECEIPTS, Declaration, Project, is_within
from harness.receipts.store import keep_receipt
from harness.review.diff import compare
from harness.review.effects import outcome
from harness.review.fetch import open_fetcher
from harness.review.git import Git, plain_environment
from harness.review.here import runtime_differences
from harness.review.report import Report
from harness.review.restoring import bring_inputs, check_out
from harness.review.sides import Side, at_revision, in_folder


@frozen
class Plan:
    commit: str
    stages: list[str]
    runtime: list[Finding]


@define
class Replay(Report):
    commit: str = ""
    same: list[str] = field(factory=list)
    harmless: list[Finding] = field(factory=list)
    """How the inputs differed, where the outputs did not."""
    parted: str | None = None
    """The first stage whose outputs differ."""


def replay(
    project: Project, stage: str | None, revision: str, announce: Callable[[Plan], None]
) -> Replay:
    """`announce` is called before any of the revision's code runs."""
    with open_fetcher(Git(project.root)) as fetcher:
        old = at_revision(fetcher, revision)
        report = Replay(old.problems, commit=(commit := fetcher.git.require_commit(revision)))
        if report.findings:
            return report
        scratch = check_out(fetcher, commit)
        targets = _targets(scratch, old, stage)
        needed = _with_ancestors(scratch, targets)
        held = _held(scratch, old, needed, targets, stage)
        skipped = [step for step in targets if step in held]
        targets = [step for step in targets if step not in held]
        free = [step for step in needed if step not in held]
        runtime = list(runtime_differences(old.receipts[s.name] for s in free if _ran(s, old)))
        complete = bool(targets) and bring_inputs(scratch, old, needed, targets, held, report)
        lacking = bool(report.findings)
        _report_skipped(old, skipped, report)
        if lacking or not targets:
            return report
        # Gates vouch for one runtime only, so on another they run again.
        steps = [
            step
            for step in free
            if step in targets or runtime or not complete or _lacks_outputs(scratch, step, old)
        ]
        announce(Plan(commit, [step.name for step in steps], runtime))
        for receipt in old.receipts.values() if held else ():
            keep_receipt(scratch, receipt)
        status = _run(scratch, steps, held, fetcher.scratch)
        new = in_folder(fetcher, scratch.root / RECEIPTS, "the replay")
        _judge(old, new, [step.name for step in steps if _ran(step, old)], status, report)
    return report


def _targets(scratch: Project, old: Side, stage: str | None) -> list[Declaration]:
    recorded = [
        step
        for step in scratch.stages.values()
        if step.name in old.receipts and old.receipts[step.name].from_dvc
    ]
    targets = [s for s in recorded if stage in (None, s.name, s.address, s.address.split("@")[0])]
    if not targets:
        known = ", ".join(step.name for step in recorded) or "none"
        raise UsageError(
            f"{old.label} has no stage {stage or ''} in dvc.yaml with a committed receipt "
            f"(it has: {known})".replace("  ", " ")
        )
    return targets


def _ran(step: Declaration, old: Side) -> bool:
    return step.name in old.receipts


def _held(
    scratch: Project,
    old: Side,
    needed: list[Declaration],
    targets: list[Declaration],
    stage: str | None,
) -> list[Declaration]:
    """The stages whose outputs are taken as recorded, for no run here is the run that made them."""
    receipts = {step: old.receipts[step.name] for step in needed if _ran(step, old)}
    finished = [step for step, receipt in receipts.items() if is_finished(scratch, receipt)]
    current = {receipt.id for receipt in old.receipts.values()}
    moved_on = any({*receipts[step].inputs.upstream.values()} - current for step in finished)
    return [
        step
        for step, receipt in receipts.items()
        if not is_repeatable(receipt)
        or (step in finished and (step not in targets or (moved_on and stage is None)))
    ]


def _report_skipped(old: Side, skipped: list[Declaration], report: Replay) -> None:
    for step in skipped:
        if is_repeatable(old.receipts[step.name]):
            report.remarks.append(Finding("left-frozen", step.name, step.address))
        else:
            report.findings.append(Finding("unrepeatable", step.name, "stretches"))


def _with_ancestors(project: Project, targets: Iterable[Declaration]) -> list[Declaration]:
    ordered: list[Declaration] = []

    def visit(step: Declaration, path: tuple[Declaration, ...]) -> None:
        if step not in ordered and step not in path:
            for other in project.stages.values():
                feeds = any(is_within(dep, other.outs) for dep in step.deps)
                if feeds or any(is_within(out, step.deps) for out in other.outs):
                    visit(other, (*path, step))
            ordered.append(step)

    for target in targets:
        visit(target, ())
    return ordered


def _lacks_outputs(scratch: Project, step: Declaration, old: Side) -> bool:
    return step.name not in old.receipts and not all(
        (scratch.root / out).exists() for out in step.outs
    )


def _run(scratch: Project, steps: list[Declaration], held: list[Declaration], state: Path) -> int:
    ours, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    activated = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    environment = {k: v for k, v in plain_environment().items() if not k.startswith("DVC_")} | {
        "PATH": os.pathsep.join((path, ours) if activated else (ours, path)),
        "DVC_SITE_CACHE_DIR": str(state / "dvc"),
        "DVC_NO_ANALYTICS": "1",
    }
    environment.pop("HARNESS_CHECKPOINTS", None)  # a replay neither resumes nor removes those
    # A receipt that was checked out must not pass for one that the replay wrote.
    for step in steps:
        scratch.receipt_path(step.name).unlink(missing_ok=True)
    commands = [
        ["unfreeze", *(step.address for step in steps if step.frozen)],
        ["freeze", *(step.address for step in held if not step.frozen)],
    ]
    commands = [command for command in commands if command[1:]]
    commands.append(["repro", "-f", "-s", "--no-commit", *(step.address for step in steps)])
    for command in commands:
        dvc = [sys.executable, "-m", "dvc", *command]
        if status := subprocess.run(dvc, cwd=scratch.root, env=environment, stdout=2).returncode:
            return status
    return 0


def _judge(old: Side, new: Side, stages: list[str], status: int, report: Replay) -> None:
    for side in (old, new):
        side.receipts = {name: side.receipts[name] for name in stages if name in side.receipts}
    for name in stages:
        a, b = old.receipts[name], new.receipts.get(name)
        if b is None:
            report.findings.append(Finding("not-replayed", name, "dvc repro", 0, status))
            del old.receipts[name]
        elif same_value(outcome(a), outcome(b)):
            report.same.append(name)
        else:
            report.parted = report.parted or name
    if new.receipts or new.problems:
        difference = compare(old, new)
        listed = report.findings if report.parted or new.problems else report.harmless
        listed += difference.findings
        report.remarks += difference.remarks
