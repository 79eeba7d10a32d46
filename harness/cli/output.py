"""How every command ends: text or one JSON object, and an exit code."""

import json
import sys
from collections.abc import Iterable
from typing import Annotated, Any, NoReturn

import typer

from harness.errors import HarnessError, UsageError, printable, printable_lines
from harness.identity.canonical import jsonable
from harness.receipts.findings import Finding
from harness.review.report import Report

STATUS = {0: "pass", 1: "fail", 2: "error", 3: "unknown"}

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
MarkdownFlag = Annotated[bool, typer.Option("--markdown", help="Print Markdown.")]


def option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


def require_one_format(markdown: bool, as_json: bool) -> None:
    if markdown and as_json:
        raise UsageError("give either --markdown or --json")


def finish(
    lines: Iterable[str],
    findings: Iterable[Finding] = (),
    *,
    exit_code: int = 0,
    as_json: bool = False,
    **extra: Any,
) -> NoReturn:
    """Print `lines`, or `{"status", "findings", **extra}`, and exit.

    A command may also raise a `HarnessError`, which `main` prints in either form.
    """
    if as_json:
        _print_json(exit_code, findings, extra)
    else:
        # Each item stays one line, whatever it holds.
        text = "".join(f"{printable(line)}\n" for line in lines)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    raise typer.Exit(exit_code)


def finish_review(lines: Iterable[str], report: Report, as_json: bool, **extra: Any) -> NoReturn:
    findings, code = report.findings, report.exit_code
    remarks = [remark.as_json() for remark in report.remarks]
    finish(lines, findings, exit_code=code, as_json=as_json, remarks=remarks, **extra)


def report_error(error: HarnessError, *, as_json: bool) -> int:
    if as_json:
        finding = Finding("error", "", type(error).__name__, found=str(error))
        _print_json(error.exit_code, [finding], {})
    print("harness:", printable_lines(error), file=sys.stderr)
    return error.exit_code


def _print_json(exit_code: int, findings: Iterable[Finding], extra: dict[str, Any]) -> None:
    report = {"status": STATUS[exit_code], "findings": [item.as_json() for item in findings]}
    print(json.dumps(jsonable(report | extra), indent=2))
