"""The gates as a stage of the pipeline."""

import logging
from pathlib import Path
from typing import Any

from harness.config import Kernels
from harness.errors import GateFailed, UsageError
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import MODEL, Mode, kernels_to_gate, plan, run_jobs
from harness.gates.engine.results import check_command, summarise, write_table
from harness.gates.kernels import KERNEL_GATES
from harness.gates.model.setup import require_targets
from harness.kernels.launch.plan import read_plan
from harness.models.determinism import set_determinism
from harness.models.families import family_of
from harness.models.shapes import read_shapes
from harness.receipts.external_inputs import PLAN
from harness.receipts.frozen import TINY_MODEL
from harness.recording.stage import Run
from harness.tasks import TASKS
from harness.training.config import GatedTraining

logger = logging.getLogger(__name__)

_UNPLANNED = {name for name, gate in KERNEL_GATES.items() if not gate.follows_plan}


def accept_targets(run: Run[Any]) -> None:
    """Before the last receipt is removed, as for any other bad param."""
    set_determinism(run.config.runtime, seed=0)
    require_targets(_bench(run, 0, run.input(TINY_MODEL), run.config.train))


def gate_stage(run: Run[Any], mode: Mode, seed: int, training: GatedTraining) -> None:
    """Gate the kernels in use, any that the params add, and the model; raise unless all pass."""
    kernels: Kernels = run.config.kernels
    set_determinism(run.config.runtime, seed)
    bench = _bench(run, seed, run.input(TINY_MODEL), training)
    gated = dict.fromkeys([*kernels_to_gate(bench, kernels.use), *kernels.check, MODEL])
    outcomes = run_jobs(plan(mode, bench, list(gated), kernels.backends))
    write_table(run.output(f"artifacts/{mode}/figures.csv"), outcomes)
    # As the receipt has it, with no place outside the project.
    plan_file = run.inputs.config["kernels"]["plan"]
    command = check_command(bench.runtime, seed, training, tiny=Path(TINY_MODEL), plan=plan_file)
    command += " --remote-code" * bench.remote_code
    results = summarise(outcomes, kernels.backends, command)
    run.report(**results.as_json())
    for warning in results.warnings:
        logger.warning(f"{mode}: warning, outside the verdict: {warning}")
    if results.failures:
        raise GateFailed("the gates did not pass\n" + "\n".join(results.failures))
    passed = sum(gate.status == "pass" for gate in results.gates.values())
    logger.info(f"{mode}: {passed} gates passed, in {len(outcomes)} cases")


def _bench(run: Run[Any], seed: int, folder: Path, training: GatedTraining) -> Bench:
    config, family = run.config, family_of(folder)
    if config.kernels.plan and (other := _UNPLANNED & family.own_kernels("fla").keys()):
        raise UsageError(f"a kernel plan cannot cover {min(other)} yet: set kernels.plan: null")
    return Bench(
        config.runtime,
        read_shapes(folder),
        seed,
        folder,
        family=family,
        remote_code=config.model.remote_code,
        output_layer=TASKS[config.data.task].uses_output_layer,
        plan=tuple(read_plan(run.outside.get(PLAN), config.runtime.device).items()),
        training=training,
    )
