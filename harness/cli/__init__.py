"""The `harness` command: arguments in; text, Markdown or JSON out.

A command imports its logic when it is called, so that none pays for another's libraries.
"""

import sys
from contextlib import nullcontext
from importlib import import_module
from itertools import takewhile
from typing import Annotated

import typer

from harness.cli.output import report_error
from harness.errors import HarnessError, UsageError
from harness.recording.process import log_to_stderr
from harness.recording.tuning import limit_spinning, without_collections

_COMMANDS = {
    "init": "init.init",
    "preview": "preview.preview",
    "verify": "review.verify",
    "diff": "review.diff",
    "audit": "review.audit",
    "id": "restore.identify",
    "keep": "restore.keep",
    "get": "restore.get",
    "run": "run.run",
    "replay": "replay.replay",
    "check": "kernels.check",
    "evaluate": "scoring.evaluate",
    "predict": "predict.predict",
    "lm-eval": "scoring.lm_eval",
    "export": "serving.export",
    "check-server": "serving.check_server",
    "bundle": "publishing.bundle",
    "report": "publishing.report",
    "tune": "kernels.tune",
}
_RUN_A_MODEL = ("evaluate", "predict", "lm-eval", "export")
_LEAVE_LITTLE_GARBAGE = ("audit", "id")
_HELP = (
    "Receipts for LoRA fine-tuning. Exit 0: it holds; 1: it does not; "
    "2: bad usage or unreadable input; 3: cannot tell."
)


def main() -> None:
    log_to_stderr()
    as_json = "--json" in takewhile("--".__ne__, sys.argv)
    if (command := next(iter(sys.argv[1:]), "")) in _RUN_A_MODEL:
        limit_spinning()
    try:
        with without_collections() if command in _LEAVE_LITTLE_GARBAGE else nullcontext():
            _build_app(command)(prog_name="harness")
    except HarnessError as error:
        sys.exit(report_error(error, as_json=as_json))
    except OSError as error:
        sys.exit(report_error(UsageError(str(error)), as_json=as_json))
    except SystemExit as stop:
        # typer has worded bad usage on stderr, and its class for it varies with the version.
        if as_json and (describe := getattr(stop.__context__, "format_message", None)):
            report_error(UsageError(describe()), as_json=True)
        raise


def _print_version(asked: bool) -> None:
    if asked:
        from harness.identity.packages import package_version

        print(f"harness {package_version('harness')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Those that come before a command's name."""


def _build_app(wanted: str) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(help=_HELP)(_options)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        module, function = _COMMANDS[name].split(".")
        # The options after a program's name are that program's.
        settings = {"allow_interspersed_args": name != "run"}
        command = getattr(import_module(f"harness.cli.commands.{module}"), function)
        app.command(name, context_settings=settings)(command)
    return app
