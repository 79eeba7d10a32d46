"""`harness bundle` and `report`, and what the review commands do with a bundle or a policy."""

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from attrs import asdict

from harness.cli.output import JsonFlag, finish_review, option
from harness.cli.render import publishing as wording
from harness.cli.render.audit import trace_page, trace_rows
from harness.cli.render.findings import rows_of
from harness.cli.render.scores import describe_score
from harness.cli.render.text import Row, aligned, count, describe_failure, some, without_repeats
from harness.identity.files import write_atomically
from harness.project.dvc_yaml import Project
from harness.publish.bundling import Options, write_bundle
from harness.publish.chain import Checked
from harness.publish.extra import TO_BUNDLE, TO_DRAW, require_publish_extra
from harness.publish.listing import is_bundle
from harness.publish.markdown import markdown_table
from harness.publish.places import require_place_for_page
from harness.publish.policy import Policy
from harness.publish.projects import NoSuchScore, check_side, open_score
from harness.publish.rules import check_policy
from harness.publish.verifying import require_signer, verify_bundle
from harness.review.audit.run_details import nearest
from harness.review.diff.compare import Diff
from harness.review.diff.sides import Side
from harness.review.report import Report
from harness.review.storage.history import History, Searched


def bundle(
    out: Annotated[Path, option("The folder to write.", "-o", "--output")],
    target: Annotated[
        str | None,
        typer.Argument(metavar="[EXPORT]", help="An export's folder. Default: the adapter."),
    ] = None,
    key: Annotated[Path | None, option("Sign with this elliptic-curve private key.")] = None,
    card: Annotated[Path | None, option("Your own Markdown and metadata for the card.")] = None,
    no_predictions: Annotated[
        bool, option("Leave out the test rows' ids and answers.", "--no-predictions")
    ] = False,
    allow_missing: Annotated[bool, option("As for verify.", "--allow-missing")] = False,
    allow_stale: Annotated[bool, option("As for verify.", "--allow-stale")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the adapter or an export, with its evidence, as one folder that anyone can check."""
    require_publish_extra(TO_BUNDLE)
    from harness.cli.render.html.pages import report_page

    options = Options(
        key=key,
        card=card,
        predictions=not no_predictions,
        allow_missing=allow_missing,
        allow_stale=allow_stale,
    )
    try:
        done = write_bundle(
            Project.find(), target, out, options, lambda x: report_page(x, wording.IN_A_BUNDLE)
        )
    except NoSuchScore as error:
        _refuse(error.report, as_json)
    if done.checked.exit_code:
        _refuse(done.checked, as_json)
    rows: list[Row] = [("wrote", f"{out}: {count(len(done.files), 'file')}")]
    rows += [("signature", f"by {key}" if key else "none: pass --key, to show who made it")]
    rows += [("your text", kind, some(words, 12)) for kind, words in done.text.items()]
    lines = aligned(without_repeats(rows)) + aligned(_notes(done.checked))
    finish_review(lines, done.checked, as_json, files=done.files, signed=bool(key), text=done.text)


def report(
    out: Annotated[Path, option("The page to write.", "-o", "--output")],
    target: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="As for audit. Default: the pipeline's score."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a score and its evidence as one HTML page that needs no network."""
    require_publish_extra(TO_DRAW)
    from harness.cli.render.html.pages import report_page

    require_place_for_page(project := Project.find(), out)
    if is_bundle(folder := Path(target or ".")):
        checked = verify_bundle(folder)
        scope = "Every file of the bundle was checked, and no key: this does not show who made it."
        page = report_page(checked, scope)
    else:
        try:
            with open_score(project, target) as scored:
                checked = scored.check(allow_stale=True)
                scope = wording.IN_THE_TREE if scored.seen.current else wording.IN_HISTORY
                page = report_page(checked, scope, scored.served())
        except NoSuchScore as error:
            _refuse(error.report, as_json)
    write_atomically(out, page.encode())
    finish_review([*aligned(_notes(checked)), f"wrote {out}"], checked, as_json, page=str(out))


def print_diff_page(project: Project, diff: Diff, old: Side, new: Side) -> NoReturn:
    require_publish_extra(TO_DRAW)
    from harness.cli.render.html.pages import diff_page

    history = History(project, Report())
    sides = {"before": check_side(history, old), "after": check_side(history, new)}
    print(diff_page(diff, {name: side for name, side in sides.items() if side}))
    raise typer.Exit(diff.exit_code)


def verify_folder(folder: Path, key: Path | None, policy: Policy | None, as_json: bool) -> NoReturn:
    checked = verify_bundle(folder, [*filter(None, [key]), *(policy.keys if policy else ())])
    if key:
        require_signer(checked, key)
    if policy:
        checked.findings += check_policy(policy, checked)
    rows: list[Row] = []
    if (evidence := checked.evidence) and not checked.exit_code:
        rows += [("score", describe_score(*item)) for item in evidence.score.scoring.heads.items()]
        rows.append(("code", wording.code_claim(evidence, is_bundle=True)))
        rows += [("policy", f"met: {', '.join(policy.rules)}")] if policy else []
    rows.append(("signature", wording.describe_signature(checked)))
    lines = [*aligned(_notes(checked) + without_repeats(rows)), wording.describe_bundle(checked)]
    ids = {x.stage: x.id for x in nearest(evidence.receipts.values())} if evidence else {}
    finish_review(lines, checked, as_json, receipts=ids, **_of_a_bundle(checked))


def apply_policy(project: Project, policy: Policy, report: Report) -> str:
    """To the project's own score. Gives a line that names the score."""
    try:
        with open_score(project, None) as scored:
            checked = scored.check_receipts()
            report.add(Report(checked.findings))
            report.findings += check_policy(policy, checked)
            return f"the policy was applied to {scored.seen.receipt.stage}"
    except NoSuchScore:
        report.findings += check_policy(policy, Checked())
        return "the policy was applied to no score"


def audit_folder(folder: Path, markdown: bool, as_json: bool) -> NoReturn:
    checked = verify_bundle(folder)
    traces, notes = [checked.trace] if checked.trace else [], _notes(checked, "warning")
    claims: list[Row] = [("signature", wording.describe_signature(checked))]
    if checked.evidence:
        claims.insert(0, ("code", wording.code_claim(checked.evidence, is_bundle=True)))
    if markdown:
        lines = ["# Audit", "", *markdown_table(("", "stage", "finding"), notes + claims)]
        lines += [line for trace in traces for line in trace_page(trace, in_git=False)]
    else:
        rows = [row for trace in traces for row in trace_rows(trace, in_git=False)]
        lines = aligned(without_repeats(rows + claims)) + aligned(notes)
    held = len(checked.evidence.receipts) if checked.evidence else 0
    finish_review(
        [*lines, wording.describe_bundle(checked)],
        checked,
        as_json,
        traces=[trace.as_json() for trace in traces],
        others=[],
        groups=[],
        searched=asdict(Searched(held, 0, 0, 0, 0)),
        **_of_a_bundle(checked),
    )


def _of_a_bundle(checked: Checked) -> dict[str, Any]:
    return {
        "signed": checked.has_signature,
        "authentic": checked.is_authentic,
        "claimed_commits": dict(checked.evidence.commits) if checked.evidence else {},
    }


def _notes(checked: Report, label: str = "remark") -> list[Row]:
    return rows_of(checked.findings) + rows_of(checked.remarks, label)


def _refuse(found: Report, as_json: bool) -> NoReturn:
    counted = sum(not finding.details.get("allowed") for finding in found.findings)
    verdict = describe_failure(found.exit_code, counted)
    lines = [*aligned(rows_of(found.findings)), f"{verdict}, so nothing was written"]
    finish_review(lines, found, as_json)
