"""`harness diff`."""

from typing import Annotated

import typer

from harness.cli.output import JsonFlag, MarkdownFlag, finish_review, require_one_format
from harness.cli.render.diff import change_rows
from harness.cli.render.text import Row, aligned, inert, markdown_table, some, without_repeats
from harness.project.dvc_yaml import Project

_SIDE = "A git revision or range, an experiment, a folder of receipts, a receipt, or weights."
_COMMENT_LIMIT = 60_000  # GitHub refuses a comment of over 65,536 characters


def diff(
    first: Annotated[str | None, typer.Argument(metavar="[A]", help=_SIDE)] = None,
    second: Annotated[str | None, typer.Argument(metavar="[B]")] = None,
    markdown: MarkdownFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """What changed, and why? By default, HEAD against the working tree."""
    from harness.review.diff.compare import diff

    require_one_format(markdown, as_json)
    report = diff(Project.find(), first, second)
    rows = change_rows(report.findings, report.remarks)
    if report.same:
        rows.append(("same", some(report.same, 20)))
    sides = f"{report.old} and {report.new}"
    if markdown:
        lines = _markdown(rows, sides, differ=bool(report.findings))
    else:
        lines = aligned(without_repeats(rows))
        lines += [] if report.findings else [f"no difference between {sides}"]
    finish_review(lines, report, as_json, same=report.same)


def _markdown(rows: list[Row], sides: str, *, differ: bool) -> list[str]:
    lines = [f"### Receipts: {'changes' if differ else 'no difference'} between {inert(sides)}", ""]
    if any(row[0] == "WARNING" for row in rows):
        lines += ["> [!CAUTION]", "> **The same inputs gave other outputs.**", ""]
    table, room = markdown_table(("", "stage", "change"), without_repeats(rows)), _COMMENT_LIMIT
    for number, line in enumerate(table):
        if (room := room - len(line.encode()) - 1) < 0:
            return [*lines, "", f"{len(table) - number - 1:,} more rows: run `harness diff`."]
        lines.append(line)
    return lines
