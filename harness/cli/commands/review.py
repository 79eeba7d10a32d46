"""`harness verify`, `diff` and `audit`: the commands that only read."""

from pathlib import Path
from typing import Annotated

import typer
from attrs import asdict

from harness.cli.output import JsonFlag, MarkdownFlag, finish_review, require_one_format
from harness.cli.render.audit import trace_page, trace_rows
from harness.cli.render.diff import change_rows
from harness.cli.render.findings import rows_of
from harness.cli.render.scores import GROUP_HEADER, SCORE_HEADER, group_rows, score_row
from harness.cli.render.text import (
    Row,
    aligned,
    count,
    describe_failure,
    some,
    table,
    without_repeats,
)
from harness.errors import UsageError
from harness.project.dvc_yaml import Project
from harness.publish.listing import is_bundle
from harness.publish.markdown import inert, markdown_table
from harness.review.storage.git import Git
from harness.review.storage.history import Searched

_RERUNNING = "To run a stage again: `dvc repro`, or `dvc repro -f -s STAGE` if DVC sees no change."
_SIDE = "A git revision or range, an experiment, a folder of receipts, a receipt, or weights."
_COMMENT_LIMIT = 60_000  # GitHub refuses a comment of over 65,536 characters
_GROUPS = "Runs that differ only in seed"
_TARGET = "A receipt, adapter, bundle, metrics file or digest prefix. Without one: all scores."


def verify(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A bundle. Without one: this project.")
    ] = None,
    public_key: Annotated[
        Path | None, typer.Option(help="The bundle has to be signed by this key.")
    ] = None,
    policy: Annotated[Path | None, typer.Option(help="A file of rules to meet as well.")] = None,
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
    """Do the receipts hold for this tree, or for a bundle?"""
    from harness.review.verify.tree import verify

    rules = None
    if policy:
        from harness.publish.policy import read_policy

        rules = read_policy(policy)
    if folder or is_bundle(Path()):
        from harness.cli.commands.publishing import verify_folder

        if allow_missing or allow_stale:
            raise UsageError("a bundle holds whole or not at all, so it takes no --allow flag")
        verify_folder(folder or Path(), public_key, rules, as_json)
    if public_key:
        raise UsageError("only a bundle is signed: name its folder")
    project = Project.find()
    receipts, report = verify(project, allow_missing=allow_missing, allow_stale=allow_stale)
    needs_a_rerun, applied = report.exit_code == 1, []
    if rules:
        from harness.cli.commands.publishing import apply_policy

        applied.append(apply_policy(project, rules, report))
    stages = list(receipts)
    rows = rows_of(report.findings)
    allowed = sum(row[0] == "allowed" for row in rows)
    if report.exit_code:
        verdict = describe_failure(report.exit_code, len(rows) - allowed)
    else:
        verdict = f"verified {count(len(stages), 'receipt')}: {some(stages, 10)}"
        verdict += f", but for the {allowed} allowed above" if allowed else ""
    lines = aligned(rows + rows_of(report.remarks, "remark")) + applied
    if needs_a_rerun and any(receipt.from_dvc for receipt in receipts.values()):
        lines.append(_RERUNNING)
    ids = {stage: receipt.id for stage, receipt in receipts.items()}
    finish_review([*lines, verdict], report, as_json, receipts=ids)


def diff(
    first: Annotated[str | None, typer.Argument(metavar="[A]", help=_SIDE)] = None,
    second: Annotated[str | None, typer.Argument(metavar="[B]")] = None,
    markdown: MarkdownFlag = False,
    html: Annotated[bool, typer.Option("--html", help="Print a page with charts.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """What changed, and why? By default, HEAD against the working tree."""
    from harness.review.diff.compare import diff
    from harness.review.diff.sides import open_sides
    from harness.review.storage.fetch import open_fetcher

    require_one_format(markdown, as_json)
    if html and (markdown or as_json):
        raise UsageError("give --html alone, without --markdown or --json")
    project = Project.find()
    with open_fetcher(Git(project.root)) as fetcher:
        old, new = open_sides(project, fetcher, first, second)
        report = diff(project, old, new)
        if html:
            from harness.cli.commands.publishing import print_diff_page

            print_diff_page(project, report, old, new)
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


def audit(
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]", help=_TARGET)] = None,
    markdown: MarkdownFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """What is behind this score, and which scores came from this adapter?"""
    from harness.review.audit.search import audit

    require_one_format(markdown, as_json)
    if is_bundle(folder := Path(target or ".")):
        from harness.cli.commands.publishing import audit_folder

        audit_folder(folder, markdown, as_json)
    report = audit(Project.find(), target)
    notes = rows_of(report.findings) + rows_of(report.remarks, "warning")
    scores = [score_row(run) for run in report.others]
    groups = [row for group in report.groups for row in group_rows(group)]
    none_yet = target is None or any(t.adapter and not t.scores for t in report.traces)
    has_score = scores or any(trace.scores or trace.metrics for trace in report.traces)
    closing = ["no score was found"] if none_yet and not has_score else []
    closing.append(_searched(report.searched))
    if markdown:
        lines = ["# Audit", "", *markdown_table(("", "stage", "finding"), notes)]
        lines += [line for trace in report.traces for line in trace_page(trace)]
        lines += ["## Scores and runs", "", *markdown_table(SCORE_HEADER, scores)] if scores else []
        lines += [f"## {_GROUPS}", "", *markdown_table(GROUP_HEADER, groups)] if groups else []
        lines += [part for line in closing for part in (f"{line.capitalize()}.", "")]
    else:
        blocks = [aligned(without_repeats(trace_rows(trace))) for trace in report.traces]
        blocks += [table([SCORE_HEADER, *scores])] if scores else []
        blocks += [[f"{_GROUPS}:", *table([GROUP_HEADER, *groups])]] if groups else []
        lines = [line for block in blocks for line in (*block, "")] + aligned(notes) + closing
    finish_review(
        lines,
        report,
        as_json,
        traces=[one.as_json() for one in report.traces],
        others=[one.as_json() for one in report.others],
        groups=[one.as_json() for one in report.groups],
        searched=asdict(report.searched),
    )


def _searched(searched: Searched) -> str:
    return (
        f"searched {count(searched.current, 'current receipt')}, {searched.kept:,} kept, "
        f"and {searched.in_git:,} in the git history of {count(searched.refs, 'ref')} "
        f"({count(searched.experiments, 'experiment')})"
    )
