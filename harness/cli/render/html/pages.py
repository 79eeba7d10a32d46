"""The two pages. Jinja escapes all that goes in, and a policy lets only our own script run."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from harness.cli.render.audit import trace_rows
from harness.cli.render.diff import change_rows
from harness.cli.render.findings import rows_of
from harness.cli.render.html import charts, sections
from harness.cli.render.html.rows import SHOWN, flips_of
from harness.cli.render.html.sections import Headline
from harness.cli.render.publishing import code_claim
from harness.cli.render.scores import describe_score
from harness.cli.render.serving import export_rows, server_rows
from harness.cli.render.text import Row, count, some, without_repeats
from harness.errors import printable_lines
from harness.publish.chain import Checked
from harness.publish.evidence import Evidence
from harness.publish.figures import model_name
from harness.receipts.findings import Finding
from harness.review.audit.trace import RunSummary
from harness.review.diff.compare import Diff
from harness.review.report import Report

_VERDICTS = {
    0: ("good", "The evidence holds"),
    1: ("bad", "The evidence does not hold"),
    2: ("bad", "Some of the evidence cannot be read"),
    3: ("unsure", "It cannot be told whether the evidence holds"),
}
_NOT_RECOMPUTED = ("unsure", "The receipts hold, but the scores were not recomputed")
_OF_THE_RUN = (
    *("adapter", "selection", "base", "data", "settings", "format", "runtime"),
    *("back ends", "gates", "segment", "trained on", "trained under"),
)


def report_page(checked: Checked, scope: str, served: Sequence[RunSummary] = ()) -> str:
    """`scope` says what was checked, and so what the verdict is worth."""
    evidence, trace, verdict = checked.evidence, checked.trace, _verdict(checked)
    page: dict[str, Any] = {"title": "Report", "subtitle": "", "headlines": [], "evidence": None}
    if evidence and trace:
        rows = trace_rows(trace)
        run = [row for row in rows if row[0] in _OF_THE_RUN]
        name = model_name(evidence) if evidence.native.scoring.adapter else evidence.score.stage
        page = _of_one_run(evidence) | {
            "title": f"Report on {name}",
            "subtitle": trace.names.get("base", ""),
            "headlines": sections.headlines(evidence.score),
            "curves": sections.curves({"": evidence}),
            "flips": sections.own_flips(evidence),
            "run": without_repeats([*run, ("code", code_claim(evidence, checked.is_bundle))]),
            "served": [_served(one) for one in (trace, *served) if _is_served(one)],
        }
        # Rows that are in two splits, say, belong beside the score that they flatter.
        verdict["findings"] += [row for row in rows if row[0] == "rows"]
    return _render("report.html", scope=scope, **page, **verdict)


def diff_page(diff: Diff, sides: Mapping[str, Checked]) -> str:
    """`sides` has `before` and `after`, where that side has a score."""
    runs = {name: side.evidence for name, side in sides.items() if side.evidence}
    both = Report()
    for side in sides.values():
        both.add(side)
    both.findings += [
        x for x in diff.findings if x.kind in ("nondeterministic", "altered", "unreadable")
    ]
    changes = change_rows(diff.findings, diff.remarks)
    changes += [("same", some(diff.same, 20))] if diff.same else []
    moved = [one for one in diff.findings if one.kind == "score"]
    flipped = {
        _head(one, moved): one.details["flipped"] for one in moved if one.details.get("flipped")
    }
    page = _of_one_run(runs["after"]) if "after" in runs else {"evidence": None}
    return _render(
        "diff.html",
        title="Changes" if diff.findings else "No difference",
        subtitle=f"from {diff.old} to {diff.new}",
        scope="On each side that has a score, its receipts were checked, and the score against "
        "the predictions. The other files were not: `harness verify` reads those.",
        headlines=_changed_headlines(runs, moved),
        changes=without_repeats(changes),
        curves=sections.curves(runs),
        flips=flips_of(flipped, "before", "after") if flipped else None,
        **page,
        **_verdict(both, is_checked=len(runs) == 2),
    )


def _head(change: Finding, among: Sequence[Finding]) -> str:
    several = len({one.stage for one in among}) > 1
    return f"{change.stage}: {change.name}" if several else change.name


def _changed_headlines(runs: Mapping[str, Evidence], moved: Sequence[Finding]) -> list[Headline]:
    was, now = (
        {line.title: line for line in sections.headlines(runs[side].score)} if side in runs else {}
        for side in ("before", "after")
    )
    tests = {
        f"{one.name}: {title}": one.details
        for one in moved
        if "after" in runs and one.stage == runs["after"].score.stage
        for title in ("accuracy", "exact match")
    }
    lines = []
    for title in now | was:
        old, new = (side.get(title, Headline(title, "none", [])) for side in (was, now))
        notes = [f"{at}: {x.notes[0]}" for at, x in (("before", old), ("after", new)) if x.notes]
        if (test := tests.get(title, {})).get("paired"):
            notes.append(
                f"{test['gained']:,} gained, {test['lost']:,} lost, p = {test['p_value']:.2g}"
            )
        lines.append(Headline(title, f"{old.value} → {new.value}", notes))
    return lines


def _of_one_run(evidence: Evidence) -> dict[str, Any]:
    return sections.predictions(evidence) | {
        "evidence": evidence,
        "figures": sections.figure_rows(evidence.score),
        "gates": sections.gates(evidence),
        "lineage": charts.draw_lineage(evidence.ordered),
        "digests": sections.digests(evidence),
    }


def _verdict(report: Report, *, is_checked: bool = True) -> dict[str, Any]:
    mood, verdict = _VERDICTS[report.exit_code if report.exit_code or is_checked else 3]
    kinds = {remark.kind for remark in report.remarks}
    if mood == "good" and "not-recomputed" in kinds:
        mood, verdict = _NOT_RECOMPUTED
    elif mood == "good" and "ungated" in kinds:
        mood, verdict = "unsure", "The receipts hold, but no gate vouches for the run"
    rows = rows_of(report.findings) + rows_of(report.remarks, "remark")
    return {"mood": mood, "verdict": verdict, "findings": rows}


def _is_served(run: RunSummary) -> bool:
    return bool(run.export_check or run.server_check)


def _served(run: RunSummary) -> tuple[str, list[Row]]:
    rows: list[Row] = [("score", describe_score(*item)) for item in run.scores.items()]
    rows += export_rows(run.export_check) if run.export_check else ()
    rows += server_rows(run.server_check) if run.server_check else ()
    return f"{run.stage} {run.id[:8]}: {run.verdict}", without_repeats(rows)


def _render(template: str, **values: Any) -> str:
    """In ASCII, so that no terminal's or browser's guess at an encoding can change it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable_lines(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["counted"] = count
    style, script = (_asset(name) for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template).render(
        values, style=style, script=script, script_digest=digest, shown=SHOWN
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def _asset(name: str) -> Markup:
    return Markup((files("harness.cli.render.html") / "templates" / name).read_text("ascii"))
