"""Running a revision's stages again, in a scratch checkout, and comparing the bits."""

from collections.abc import Callable

from attrs import define, field

from harness.errors import UsageError
from harness.project.dvc_yaml import RECEIPTS, Declaration, Project, is_within
from harness.receipts.findings import Finding
from harness.receipts.frozen import is_frozen_training, is_repeatable
from harness.receipts.portable import asks_for_portable
from harness.receipts.receipt import Receipt
from harness.receipts.store import keep_receipt
from harness.review.audit.run_details import is_gate
from harness.review.diff.compare import compare
from harness.review.diff.effects import same_outcome
from harness.review.diff.sides import Side, at_revision, in_folder
from harness.review.report import Report
from harness.review.restore.checkout import Steps, bring_inputs, check_out, move_to_the_cpu
from harness.review.restore.rerun import not_on_record, run_again, steps_outside_dvc
from harness.review.runtime_drift import runtime_differences
from harness.review.storage.fetch import open_fetcher
from harness.review.storage.git import Git

Announce = Callable[[str, list[str], list[Finding]], None]
"""Told the commit, the stages and how the runtime differs, before any of that code runs."""


@define
class Replay(Report):
    commit: str = ""
    same: list[str] = field(factory=list)
    gated_again: list[str] = field(factory=list)
    """The gates of a portable run, which passed here. Their references' bits are not portable."""
    harmless: list[Finding] = field(factory=list)
    """How the inputs differed, where the outputs did not."""
    parted: str | None = None
    """The first stage whose outputs differ."""


def replay(project: Project, stage: str | None, revision: str, announce: Announce) -> Replay:
    with open_fetcher(Git(project.root)) as fetcher:
        old = at_revision(fetcher, revision)
        report = Replay(old.problems, commit=(commit := fetcher.git.require_commit(revision)))
        if report.findings:
            return report
        scratch = check_out(fetcher, commit)
        known = [*scratch.stages.values(), *steps_outside_dvc(scratch, old.receipts)]
        targets = _targets(known, old, stage, report)
        needed = _with_ancestors(known, targets)
        held = _held(scratch, old, needed, targets, stage)
        skipped = [held[step] for step in targets if step in held]
        targets = [step for step in targets if step not in held]
        free = [step for step in needed if step not in held]
        runtime = list(runtime_differences(old.receipts[s.name] for s in free if _ran(s, old)))
        complete = bool(targets) and bring_inputs(scratch, old, needed, targets, held, report)
        lacking = bool(report.findings)
        for reason in skipped:
            (report.remarks if reason.kind == "left-frozen" else report.findings).append(reason)
        if lacking or not targets:
            return report
        # Gates vouch for one runtime only, so on another they run again.
        steps = [
            step
            for step in free
            if step in targets or runtime or not complete or _lacks_outputs(scratch, step, old)
        ]
        announce(commit, [step.name for step in steps], runtime)
        if any(change.name == "device" for change in runtime):
            move_to_the_cpu(scratch)
        for receipt in old.receipts.values() if held else ():
            keep_receipt(scratch, receipt)
        status = run_again(scratch, old, steps, held)
        new = in_folder(fetcher, scratch.root / RECEIPTS, "the replay")
        _judge(old, new, [step.name for step in steps if _ran(step, old)], status, report)
    return report


def _targets(known: Steps, old: Side, stage: str | None, report: Replay) -> list[Declaration]:
    recorded = [
        step
        for step in known
        if _ran(step, old) and old.receipts[step.name].from_dvc == bool(step.address)
    ]
    if stage is None and any(step.address for step in recorded):
        report.remarks += [Finding("left-out", s.name, s.name) for s in recorded if not s.address]
        return [step for step in recorded if step.address]
    targets = [s for s in recorded if stage in (None, s.name, s.address, s.address.split("@")[0])]
    if not targets:
        names = ", ".join(step.name for step in recorded) or "none"
        raise UsageError(
            f"{old.label} has no committed receipt {f'of {stage} ' if stage else ''}from a stage "
            f"of dvc.yaml or from `harness run` (it has: {names}); commit it, or name another"
        )
    return targets


def _ran(step: Declaration, old: Side) -> bool:
    return step.name in old.receipts


def _held(
    scratch: Project, old: Side, needed: Steps, targets: Steps, stage: str | None
) -> dict[Declaration, Finding]:
    """The stages whose outputs are taken as recorded, each with why no run here could make them."""
    receipts = {step: old.receipts[step.name] for step in needed if _ran(step, old)}
    finished = [step for step, receipt in receipts.items() if is_frozen_training(scratch, receipt)]
    current = {receipt.id for receipt in old.receipts.values()}
    moved_on = any({*receipts[step].inputs.upstream.values()} - current for step in finished)
    held = {}
    for step, receipt in receipts.items():
        if not step.address and (lacking := not_on_record(receipt)):
            held[step] = Finding("unrepeatable", step.name, "command", details={"hidden": lacking})
        elif not is_repeatable(receipt):
            held[step] = Finding("unrepeatable", step.name, "stretches")
        elif step in finished and (step not in targets or (moved_on and stage is None)):
            held[step] = Finding("left-frozen", step.name, step.address)
    return held


def _with_ancestors(known: Steps, targets: Steps) -> list[Declaration]:
    ordered: list[Declaration] = []

    def visit(step: Declaration, path: tuple[Declaration, ...]) -> None:
        if step not in ordered and step not in path:
            for other in known:
                feeds = any(is_within(dep, other.outs) for dep in step.deps)
                if feeds or any(is_within(out, step.deps) for out in other.outs):
                    visit(other, (*path, step))
            ordered.append(step)

    for target in targets:
        visit(target, ())
    return ordered


def _lacks_outputs(scratch: Project, step: Declaration, old: Side) -> bool:
    return not _ran(step, old) and not all((scratch.root / out).exists() for out in step.outs)


def _judge(old: Side, new: Side, stages: list[str], status: int, report: Replay) -> None:
    for side in (old, new):
        side.receipts = {name: side.receipts[name] for name in stages if name in side.receipts}
    for name in stages:
        a, b = old.receipts[name], new.receipts.get(name)
        if b is None:
            command = "dvc repro" if a.from_dvc else "harness run"
            report.findings.append(Finding("not-replayed", name, command, 0, status))
            del old.receipts[name]
        elif live := _live_code(a, b):
            report.findings.append(Finding("live-code", name, "sources", found=", ".join(live)))
        elif same_outcome(a, b):
            report.same.append(name)
        elif (
            asks_for_portable(a)
            and is_gate(b)  # by what ran here: any receipt can claim to be a gate's
            and a.verdict == b.verdict == "pass"
            and a.inputs.runtime != b.inputs.runtime
        ):
            report.gated_again.append(name)
        else:
            report.parted = report.parted or name
    if new.receipts or new.problems:
        difference = compare(old, new)
        difference.findings = [
            finding
            for finding in difference.findings
            if finding.stage not in report.gated_again or finding.kind not in ("output", "result")
        ]
        listed = report.findings if report.parted or new.problems else report.harmless
        listed += difference.findings
        report.remarks += difference.remarks


def _live_code(old: Receipt, new: Receipt) -> list[str]:
    """The run's sources that the replay imported from elsewhere, as from the working tree."""
    lost = [name for name in old.inputs.sources if name not in new.inputs.sources]
    return lost if {*new.omitted.get("code", ())} - {*old.omitted.get("code", ())} else []
