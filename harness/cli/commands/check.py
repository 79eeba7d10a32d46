"""`harness check`."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.output import JsonFlag, finish
from harness.config import Runtime
from harness.config.structuring import structure
from harness.errors import require_train_extra
from harness.receipts.results import GateResult

_VERDICTS = {0: "pass", 1: "FAIL", 3: "cannot tell: a gate did not run"}


def check(
    kernel: Annotated[
        list[str] | None,
        typer.Option(
            help="gdn, kda, conv, attention, mamba3, delta, norm, glu, lora or model. Default: all."
        ),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="Take the shapes from this checkpoint's config.json.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    backend: Annotated[list[str] | None, typer.Option(help="torch or fla. Default: both.")] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(help="Only this case, as a failure names it; * is a wildcard."),
    ] = None,
    tiny: Annotated[
        Path | None, typer.Option(help="Run the model gates on the weights of a build stage.")
    ] = None,
    plan: Annotated[
        Path | None, typer.Option(help="Check the launch configs of this kernel plan.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, help="As runtime.threads.")] = 2,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the inputs.")] = 0,
    receipt: Annotated[
        bool, typer.Option("--receipt", help="Write receipts/check.json, for a run to cite.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run the parity and repeat gates, in any folder."""
    require_train_extra()
    from harness.standalone import check as standalone

    runtime = structure({"device": device, "threads": threads}, Runtime)
    request = standalone.Request(
        runtime,
        tuple(kernel or ()),
        tuple(backend or ()),
        tuple(case or ()),
        model,
        tiny,
        seed,
        plan,
    )
    checked = standalone.check(request, receipt=receipt)
    results = checked.results
    lines = [*_table(results.gates), *results.unchecked]
    for warning in results.warnings:
        lines += ["", "warning, outside the verdict:", *warning.splitlines()]
    for failure in results.failures:
        lines += ["", *failure.splitlines()]
    lines += ["", f"{_VERDICTS[checked.exit_code]}, on {device}"]
    if device == "cpu" and shutil.which("nvidia-smi"):
        lines.append("The GPU was not checked: pass --device cuda.")
    finish(
        lines, checked.findings, exit_code=checked.exit_code, as_json=as_json, **results.as_json()
    )


def _table(gates: dict[str, GateResult]) -> Iterator[str]:
    rows = [("gate", "status", "cases", "worst", "bound", "of")]
    for title, gate in gates.items():
        if worst := gate.worst:
            what = f"{worst.tensor} in {worst.case}: {worst.measure}"
            figures = (f"{worst.value:.2g}", f"{worst.bound:.2g}", what)
        else:
            figures = ("", "", gate.cause or "")
        rows.append((title, gate.status, str(gate.cases), *figures))
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    for *cells, last in rows:
        yield "  ".join([*map(str.ljust, cells, widths), last]).rstrip()
