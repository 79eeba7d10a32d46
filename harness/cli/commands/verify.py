"""`harness verify`."""

from typing import Annotated

import typer

from harness.cli.output import JsonFlag, finish_review
from harness.cli.render.findings import rows_of
from harness.cli.render.text import aligned, count, some
from harness.project.dvc_yaml import Project

_RERUNNING = "To run a stage again: `dvc repro`, or `dvc repro -f -s STAGE` if DVC sees no change."


def verify(
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Pass, and list, absent artifacts.")
    ] = False,
    allow_stale: Annotated[
        bool,
        typer.Option(
            "--allow-stale", help="Pass, and list, receipts whose sources are an earlier commit's."
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Do the receipts hold for this tree?"""
    from harness.review.verify.tree import verify

    receipts, report = verify(Project.find(), allow_missing=allow_missing, allow_stale=allow_stale)
    stages = list(receipts)
    rows = rows_of(report.findings)
    allowed = sum(row[0] == "allowed" for row in rows)
    found = count(len(rows) - allowed, "finding")
    verdict = {
        0: f"verified {count(len(stages), 'receipt')}: {some(stages, 10)}"
        + (f", but for the {allowed} allowed above" if allowed else ""),
        1: f"does not hold: {found}",
        2: f"unreadable input: {found}",
        3: f"cannot tell: {found}",
    }
    lines = aligned(rows + rows_of(report.remarks, "remark"))
    if report.exit_code == 1 and any(receipt.from_dvc for receipt in receipts.values()):
        lines.append(_RERUNNING)
    ids = {stage: receipt.id for stage, receipt in receipts.items()}
    finish_review([*lines, verdict[report.exit_code]], report, as_json, receipts=ids)
