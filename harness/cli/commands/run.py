"""`harness run`."""

import os
import signal
from typing import Annotated, Any

import typer

from harness.project.dvc_yaml import Project
from harness.standalone.run.wrap import Options, wrap

_Many = list[str] | None


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    name: Annotated[str | None, _option("--name", "N", "Write receipts/N.json [run].")] = None,
    source: Annotated[_Many, _option("--source", "P", "Code that it runs.")] = None,
    reads: Annotated[_Many, _option("--input", "P", "Data, a model or a receipt.")] = None,
    output: Annotated[_Many, _option("--output", "P", "A file or folder that it writes.")] = None,
    metrics: Annotated[_Many, _option("--metrics", "GLOB", "Its result files.")] = None,
    ignore: Annotated[_Many, _option("--ignore", "GLOB", "Outputs to leave out, as logs.")] = None,
    ignore_metric: Annotated[
        _Many, _option("--ignore-metric", "KEY", "A key of its result files to leave out.")
    ] = None,
    python: Annotated[str | None, _option("--python", "P", "The Python that it starts.")] = None,
) -> None:
    """Give any program a receipt. Under DVC, dvc.yaml gives the name, inputs and outputs."""
    lists = (source or (), reads or (), output or (), metrics or (), ignore or ())
    options = Options(name, *lists, python, ignore_metric or ())
    status = wrap(Project.find(), command, options)
    if status < 0:  # die as the child did, for whoever waits on us
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    raise typer.Exit(status if status >= 0 else 128 - status)
