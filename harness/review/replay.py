"""Running a revision's stages again, in a scratch checkout, and comparing the bits."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from attrs import define, field, frozen

from harness.errors import UsageError
from harness.identity.canonical import same_value
from harness.identity.files import digest_file
from harness.receipts.finding import Finding
from harness.receipts.project import RECEIPTS, Declaration, Project, is_within
from harness.review.diff import compare
from harness.review.effects import outcome
from harness.review.fetch import Fetcher, open_fetcher
from harness.review.get import locate
from harness.review.git import Git, plain_environment
from harness.review.here import runtime_differences
from harness.review.history import Sighting
from harness.review.reading import files_of
from harness.review.report import Report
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
        scratch = _check_out(fetcher, commit)
        targets = _targets(scratch, old, stage)
        needed = _with_ancestors(scratch, targets)
        recorded = [old.receipts[step.name] for step in needed if step.name in old.receipts]
        runtime = list(runtime_differences(recorded))
        complete = _bring_inputs(scratch, old, needed, targets, report)
        if report.findings:
            return report
        # Gates vouch for one runtime only, so on another they run again.
        steps = [
            step
            for step in needed
            if step in targets or runtime or not complete or _lacks_outputs(scratch, step, old)
        ]
        announce(Plan(commit, [step.name for step in steps], runtime))
        status = _run(scratch, steps, fetcher.scratch)
        new = in_folder(fetcher, scratch.root / RECEIPTS, "the replay")
        _judge(old, new, [step.name for step in steps if step.name in old.receipts], status, report)
    return report


def _check_out(fetcher: Fetcher, commit: str) -> Project:
    """A clone that borrows the objects leaves nothing in the repository, even if we are killed."""
    git, folder = fetcher.git, fetcher.scratch / "checkout"
    objects = git.root / git.text("rev-parse", "--git-path", "objects")
    folder.mkdir()
    clone = Git(folder)
    clone.run("init", "-q", f"--object-format={git.text('rev-parse', '--show-object-format')}")
    (folder / ".git/objects/info/alternates").write_text(f"{objects.resolve()}\n")
    if git.shallow:
        shutil.copy(git.root / git.text("rev-parse", "--git-path", "shallow"), folder / ".git")
    clone.run("checkout", "-q", "--detach", commit)
    return Project((folder / git.text("rev-parse", "--show-prefix")).resolve())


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


def _bring_inputs(
    scratch: Project,
    old: Side,
    needed: list[Declaration],
    targets: list[Declaration],
    report: Replay,
) -> bool:
    """Restore the recorded files. False if an earlier stage has to make some of them again."""
    complete = True
    remade = [out for step in targets for out in step.outs]
    producible = [out for step in needed for out in step.outs]
    names = {*(step.name for step in needed), *(name for step in needed for name in step.upstream)}
    for receipt in (old.receipts[name] for name in sorted(names & old.receipts.keys())):
        for name, sha256 in receipt.inputs.sources.items():
            source = scratch.root / name
            if not is_within(name, producible) and not (
                source.is_file() and digest_file(source) == sha256
            ):
                report.remarks.append(Finding("other-source", receipt.stage, name, sha256))
        for name, digests in files_of(receipt).items():
            copy = scratch.root / name
            if is_within(name, remade) or os.path.lexists(copy):
                continue
            if not copy.resolve().is_relative_to(scratch.root):
                raise UsageError(f"{name} leaves the project through a link")
            if path := locate(
                old.fetcher, Sighting(receipt, commit=old.commit), name, digests["sha256"]
            ):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            elif is_within(name, producible):
                complete = False
            else:
                report.findings.append(Finding("absent", receipt.stage, name, digests["sha256"]))
    return complete


def _run(scratch: Project, steps: list[Declaration], state: Path) -> int:
    ours, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    activated = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    environment = {k: v for k, v in plain_environment().items() if not k.startswith("DVC_")} | {
        "PATH": os.pathsep.join((path, ours) if activated else (ours, path)),
        "DVC_SITE_CACHE_DIR": str(state / "dvc"),
        "DVC_NO_ANALYTICS": "1",
    }
    # A receipt that was checked out must not pass for one that the replay wrote.
    for step in steps:
        scratch.receipt_path(step.name).unlink(missing_ok=True)
    frozen_steps = [step.address for step in steps if step.frozen]
    commands = [["unfreeze", *frozen_steps]] if frozen_steps else []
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
