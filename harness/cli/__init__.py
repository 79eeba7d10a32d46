"""The `harness` command: arguments in; text, Markdown or JSON out.

A command imports its logic when it is called, so that none pays for another's libraries.
"""

import sys
from itertools import takewhile

import typer

from harness.cli import artifacts, audit, check, diff, evaluate, replay, run, verify
from harness.cli.output import report_error
from harness.errors import HarnessError, UsageError

app = typer.Typer(
    help="Receipts for LoRA fine-tuning. Exit 0: it holds; 1: it does not; "
    "2: bad usage or unreadable input; 3: cannot tell.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(verify.verify)
app.command()(diff.diff)
app.command()(audit.audit)
app.command("id")(artifacts.identify)
app.command()(artifacts.keep)
app.command()(artifacts.get)
app.command(context_settings=run.RUN_SETTINGS)(run.run)
app.command()(replay.replay)
app.command()(check.check)
app.command()(evaluate.evaluate)


def main() -> None:
    as_json = "--json" in takewhile("--".__ne__, sys.argv)
    try:
        app(prog_name="harness")
    except HarnessError as error:
        sys.exit(report_error(error, as_json=as_json))
    except OSError as error:
        sys.exit(report_error(UsageError(str(error)), as_json=as_json))
