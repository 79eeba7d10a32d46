"""`harness audit`."""

from typing import Annotated

import typer
from attrs import asdict

from harness.cli.output import JsonFlag, MarkdownFlag, finish_review, require_one_format
from harness.cli.render.audit import trace_page, trace_rows
from harness.cli.render.findings import rows_of
from harness.cli.render.scores import GROUP_HEADER, SCORE_HEADER, group_rows, score_row
from harness.cli.render.text import aligned, count, markdown_table, table, without_repeats
from harness.project.dvc_yaml import Project
from harness.review.storage.history import Searched

_GROUPS = "Runs that differ only in seed"
_TARGET = "A receipt, an adapter, a metrics file or a digest prefix. Without one: all scores."


def audit(
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]", help=_TARGET)] = None,
    markdown: MarkdownFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """What is behind this score, and which scores came from this adapter?"""
    from harness.review.audit.search import audit

    require_one_format(markdown, as_json)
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
