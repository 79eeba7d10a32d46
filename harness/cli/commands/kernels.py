"""`harness check` and `tune`: the kernels on this machine."""

import math
import shutil
from pathlib import Path
from typing import Annotated, get_args

import typer
from attrs import asdict, astuple, evolve

from harness.cli.commands.scoring import Family
from harness.cli.output import JsonFlag, finish
from harness.cli.render.text import table
from harness.config import Kernel, Model, Runtime
from harness.config.structuring import structure
from harness.errors import require_train_extra
from harness.receipts.results import GateResult
from harness.training.config import Train

_Model = Annotated[
    Path | None, typer.Option(help="Take the shapes from this checkpoint's config.json.")
]
_VERDICTS = {0: "pass", 1: "FAIL", 3: "cannot tell: a gate did not run"}


def check(
    kernel: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(get_args(Kernel))} or model. Default: all that apply."),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="Gate this checkpoint's family, from its config.json.")
    ] = None,
    family: Family = "auto",
    remote_code: Annotated[
        bool, typer.Option("--remote-code", help="As model.remote_code: true.")
    ] = False,
    quantize: Annotated[str | None, typer.Option(help="nf4, as model.quantize.")] = None,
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
    target: Annotated[
        list[str] | None, typer.Option(help="As one of train.targets. Default: all-linear.")
    ] = None,
    rslora: Annotated[bool, typer.Option("--rslora", help="As train.rslora: true.")] = False,
    weight_decay: Annotated[
        bool, typer.Option("--weight-decay", help="As any train.weight_decay above 0.")
    ] = False,
    no_clipping: Annotated[
        bool, typer.Option("--no-clipping", help="As train.max_grad_norm: null.")
    ] = False,
    graphs: Annotated[bool, typer.Option("--graphs", help="As train.graphs: true.")] = False,
    portable: Annotated[
        bool, typer.Option("--portable", help="As runtime.portable: true.")
    ] = False,
    receipt: Annotated[
        bool, typer.Option("--receipt", help="Write receipts/check.json, for a run to cite.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run the parity and repeat gates, in any folder."""
    require_train_extra()
    from harness.standalone import check as standalone

    runtime = structure({"device": device, "threads": threads, "portable": portable}, Runtime)
    chosen = tuple(kernel or ()), tuple(backend or ()), tuple(case or ())
    training = structure({"targets": target or None, "rslora": rslora}, Train).gated
    training = evolve(training, decays=weight_decay, clips=not no_clipping, graphs=graphs)
    base = structure({"family": family, "quantize": quantize}, Model)
    settings = (base.is_generic, remote_code, bool(base.quantize))
    request = standalone.Request(runtime, *chosen, model, tiny, seed, plan, training, *settings)
    checked = standalone.check(request, receipt=receipt)
    results = checked.results
    lines = [*_table(results.gates), *results.unchecked]
    if coverage := checked.coverage:
        parts = [(f"family {coverage.family}", "status", "detail"), *map(astuple, coverage.parts)]
        lines += ["", *table(parts, gap="  ")]
        results = evolve(results, extra={"coverage": asdict(coverage)})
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


def _table(gates: dict[str, GateResult]) -> list[str]:
    rows = [("gate", "status", "cases", "worst", "bound", "of")]
    for title, gate in gates.items():
        if worst := gate.worst:
            what = f"{worst.tensor} in {worst.case}: {worst.measure}"
            figures = (f"{worst.value:.2g}", f"{worst.bound:.2g}", what)
        else:
            figures = ("", "", gate.cause or "")
        rows.append((title, gate.status, str(gate.cases), *figures))
    return table(rows, gap="  ")


def tune(
    output: Annotated[Path, typer.Option("--output", "-o", help="The plan to write.")] = Path(
        "kernel-plan.json"
    ),
    model: _Model = None,
    rows: Annotated[int, typer.Option(min=1, help="As train.micro_batch.")] = 8,
    tokens: Annotated[int, typer.Option(min=1, help="The usual length of a row.")] = 2048,
    as_json: JsonFlag = False,
) -> None:
    """Time this GPU's launch configs once, and pin the fastest in a kernel plan."""
    require_train_extra()
    from harness.kernels.launch.plan import fastest
    from harness.standalone import tune as tuning

    timings = tuning.tune(output, model, rows, tokens)
    chosen = fastest(timings)
    width = max(map(len, chosen))
    lines = [
        f"{kernel:{width}}  {timings[kernel][config]:6.3f} ms  {config}, the fastest of "
        f"{sum(map(math.isfinite, timings[kernel].values()))}"
        for kernel, config in chosen.items()
    ]
    lines += ["", f"Commit {output}, and name it in kernels.plan in params.yaml."]
    finish(lines, as_json=as_json, plan=str(output), configs=chosen, milliseconds=timings)
