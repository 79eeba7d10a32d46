"""The gates as a stage of the pipeline."""

import sys
from pathlib import Path
from typing import Any

from harness.config import Kernels, Runtime
from harness.errors import GateFailed
from harness.gates.gate import Bench
from harness.gates.jobs import Mode
from harness.gates.results import check_command, summarise, write_table
from harness.gates.suite import MODEL, plan, run_jobs
from harness.kernels.binding import model_backends
from harness.models.architecture import is_hybrid
from harness.models.determinism import set_determinism
from harness.models.tiny import read_shapes
from harness.receipts.recording import Run


def gate_stage(run: Run[Any], mode: Mode, seed: int, *, tiny: str, table: str) -> None:
    """Gate the kernels in use, any that the params add, and the model; raise unless all pass."""
    runtime: Runtime = run.config.runtime
    kernels: Kernels = run.config.kernels
    set_determinism(runtime, seed)
    folder = run.input(tiny)
    hybrid, generates = is_hybrid(folder), run.config.data.task == "generate"
    bench = Bench(
        runtime, read_shapes(folder), seed, folder, hybrid, run.config.model.remote_code, generates
    )
    in_use = [*model_backends(kernels.use, runtime.device, "bf16", hybrid=hybrid), "delta"]
    names = list(dict.fromkeys([*in_use, *kernels.check, MODEL]))
    outcomes = run_jobs(plan(mode, bench, names, kernels.backends))
    write_table(run.output(table), outcomes)
    results = summarise(outcomes, kernels.backends, check_command(runtime, seed, tiny=Path(tiny)))
    run.report(**results)
    for warning in results["warnings"]:
        print(f"{mode}: warning, outside the verdict: {warning}", file=sys.stderr)
    if results["failures"]:
        raise GateFailed("the gates did not pass\n" + "\n".join(results["failures"]))
    print(f"{mode}: {len(results['gates'])} gates passed, in {len(outcomes)} cases")
