"""`harness replay`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli.output import JsonFlag, finish_review
from harness.cli.render.diff import change_rows
from harness.cli.render.findings import rows_of
from harness.cli.render.text import aligned, some, without_repeats
from harness.errors import printable
from harness.project.dvc_yaml import Project

if TYPE_CHECKING:
    from harness.review.restore.replay import Plan


def replay(
    stage: Annotated[
        str | None, typer.Argument(metavar="[STAGE]", help="Without one: every stage.")
    ] = None,
    revision: Annotated[str, typer.Option("--rev", help="A git revision or experiment.")] = "HEAD",
    as_json: JsonFlag = False,
) -> None:
    """Does it give the same bits again? This executes that revision's code."""
    from harness.review.restore.replay import replay

    report = replay(Project.find(), stage, revision, _announce)
    rows = change_rows([*report.findings, *report.harmless], report.remarks)
    lines = aligned(without_repeats(rows))
    if report.same:
        lines.append(f"same bits: {some(report.same, 20)}")
    if report.parted:
        steps = [f for f in report.findings if f.kind == "step" and f.stage == report.parted]
        at = f", at step {steps[0].details['step']}" if steps else ""
        lines.append(f"the bits first part in {report.parted}{at}")
    report.remarks = [*report.harmless, *report.remarks]
    outcome = {"commit": report.commit, "same": report.same, "parted": report.parted}
    finish_review(lines, report, as_json, **outcome)


def _announce(plan: "Plan") -> None:
    lines = [row[-1] for row in rows_of(plan.runtime)]
    lines.append(
        f"this executes the code of {plan.commit[:8]}, in a scratch checkout: "
        f"{some(plan.stages, 20)}"
    )
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
