"""`harness replay`: running a committed stage again, or a sample of a training's steps."""

import os
import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.output import JsonFlag, finish_review, option
from harness.cli.render.findings import rows_of
from harness.cli.render.text import aligned, some, without_repeats
from harness.errors import UsageError, printable, require_train_extra
from harness.project.dvc_yaml import Project
from harness.project.paths import git_top
from harness.receipts.findings import Finding
from harness.spot_check.intervals import Interval, parse_span

_SEED_BITS = 48
"""JSON holds such a number exactly."""


def replay(
    stage: Annotated[
        str | None, typer.Argument(metavar="[STAGE]", help="Without one: every stage.")
    ] = None,
    revision: Annotated[str, typer.Option("--rev", help="A git revision or experiment.")] = "HEAD",
    sample: Annotated[
        int | None, option("Replay only this many intervals between a training's snapshots.")
    ] = None,
    seed: Annotated[int | None, option("Pick the sample by this, and not at random.")] = None,
    steps: Annotated[str | None, option("Replay only from snapshot A to B, given as A:B.")] = None,
    base: Annotated[Path | None, option("With --sample or --steps: the base's folder.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Does it give the same bits again? Without --sample or --steps, this executes its code."""
    if sample is not None and steps is not None:
        raise UsageError("give either --sample or --steps")
    if sample is not None and sample < 1:
        raise UsageError("--sample must be 1 or more")
    if seed is not None and not sample:
        raise UsageError("--seed picks a sample: give --sample too")
    if wanted := sample if steps is None else parse_span(steps):
        _spot_check(stage, revision, wanted, seed, base, as_json)
    elif base:
        raise UsageError("--base goes with --sample or --steps")
    else:
        _replay_stages(stage, revision, as_json)


def _spot_check(
    stage: str | None,
    revision: str,
    wanted: int | Interval,
    seed: int | None,
    base: Path | None,
    as_json: bool,
) -> None:
    project = Project.find()
    _import_nothing_from(project)
    require_train_extra()
    from harness.cli.render.spot_check import spot_check_json, spot_check_lines
    from harness.spot_check.check import Sample, spot_check

    is_drawn, seed = seed is None, secrets.randbits(_SEED_BITS) if seed is None else seed
    choice = Sample(wanted, seed) if isinstance(wanted, int) else wanted
    seed = seed if isinstance(wanted, int) else None
    report = spot_check(project, stage or "train", revision, choice, base)
    lines = spot_check_lines(report, seed, is_drawn=is_drawn)
    finish_review(lines, report, as_json, **spot_check_json(report, seed))


def _import_nothing_from(project: Project) -> None:
    """`python -m` and PYTHONPATH would let a file of the author's pass for a library."""
    top = git_top(project.root.resolve()) or project.root.resolve()
    given = (
        Path(entry).resolve() for entry in ("", *os.getenv("PYTHONPATH", "").split(os.pathsep))
    )
    theirs = {path for path in given if path.is_relative_to(top)}
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in theirs]


def _replay_stages(stage: str | None, revision: str, as_json: bool) -> None:
    from harness.cli.render.diff import change_rows
    from harness.review.restore.replay import replay

    report = replay(Project.find(), stage, revision, _announce)
    rows = change_rows([*report.findings, *report.harmless], report.remarks)
    lines = aligned(without_repeats(rows))
    if report.same:
        lines.append(f"same bits: {some(report.same, 20)}")
    if report.gated_again:
        lines.append(f"passed again on this machine: {some(report.gated_again, 20)}")
    if report.parted:
        steps = [f for f in report.findings if f.kind == "step" and f.stage == report.parted]
        at = f", at step {steps[0].details['step']}" if steps else ""
        lines.append(f"the bits first part in {report.parted}{at}")
    report.remarks = [*report.harmless, *report.remarks]
    outcome = {"commit": report.commit, "same": report.same, "parted": report.parted}
    finish_review(lines, report, as_json, **outcome, gated_again=report.gated_again)


def _announce(commit: str, stages: list[str], runtime: list[Finding]) -> None:
    lines = [row[-1] for row in rows_of(runtime)]
    lines += [f"this executes the code of {commit[:8]}, in a scratch checkout: {some(stages, 20)}"]
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
