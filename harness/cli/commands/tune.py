"""`harness tune`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.output import JsonFlag, finish
from harness.errors import require_train_extra


def tune(
    output: Annotated[Path, typer.Option("--output", "-o", help="The plan to write.")] = Path(
        "kernel-plan.json"
    ),
    model: Annotated[
        Path | None, typer.Option(help="Take the shapes from this checkpoint's config.json.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="As train.micro_batch.")] = 8,
    tokens: Annotated[int, typer.Option(min=1, help="The usual length of a row.")] = 2048,
    as_json: JsonFlag = False,
) -> None:
    """Time this GPU's launch configs once, and pin the fastest in a kernel plan."""
    require_train_extra()
    from harness.kernels.launch.tuning import fastest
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
