"""The gates as a stage of the pipeline."""

import logging
from pathlib import Path
from typing import Any

from harness.config import Kernels
from harness.errors import GateFailed, UsageError
from harness.gates import cache
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import MODEL, Mode, kernels_to_gate, plan
from harness.gates.engine.results import check_command, summarise, write_table
from harness.gates.engine.running import run_jobs
from harness.gates.kernels import KERNEL_GATES
from harness.gates.model.setup import require_targets
from harness.identity.packages import ALL_PACKAGES
from harness.kernels.launch.plan import read_plan
from harness.models.determinism import set_determinism
from harness.models.families import family_of
from harness.models.shapes import read_shapes
from harness.receipts.external_inputs import PLAN, plan_file
from harness.receipts.frozen import TINY_MODEL
from harness.receipts.results import GateResults
from harness.recording.stage import Run, stage
from harness.tasks import TASKS
from harness.training.graphs import require_capturable

logger = logging.getLogger(__name__)

_UNPLANNED = {name for name, gate in KERNEL_GATES.items() if not gate.follows_plan}


def gate_stage(config_type: type[Any], mode: Mode) -> None:
    """Gate the kernels in use, any that the params add, and the model; raise unless all pass."""
    table = f"artifacts/{mode}/figures.csv"
    with stage(
        config_type,
        packages=ALL_PACKAGES,
        accept=_accept,
        outside=lambda config: plan_file(config.kernels),
    ) as run:
        passes = cache.GateCache.open(run, table)
        if remembered := passes and passes.recall():
            run.output(table).write_bytes(remembered.table)
            run.report(**remembered.results)
        else:
            run.report(**_run_gates(run, mode, run.output(table)).as_json())
        results = GateResults.read(run.results)
        for warning in results.warnings:
            logger.warning(f"{mode}: warning, outside the verdict: {warning}")
        if results.failures:
            raise GateFailed("the gates did not pass\n" + "\n".join(results.failures))
        passed = sum(gate.status == "pass" for gate in results.gates.values())
        cases = sum(gate.cases for gate in results.gates.values())
        when = f", earlier on this machine (to run them again, set {cache.SWITCH}=off)"
        logger.info(f"{mode}: {passed} gates passed, in {cases} cases{when if remembered else ''}")
    if passes and not remembered:
        passes.remember()


def _accept(run: Run[Any]) -> None:
    """Before the last receipt is removed, as for any other bad param."""
    cache.is_on()
    set_determinism(run.config.runtime, seed=0)
    bench = _bench(run, 0)
    require_targets(bench)
    if bench.training.graphs and bench.runtime.device == "cuda":
        require_capturable(bench.family, run.config.kernels.in_use(bench.runtime))


def _run_gates(run: Run[Any], mode: Mode, table: Path) -> GateResults:
    kernels: Kernels = run.config.kernels
    bench = _bench(run, getattr(run.config, mode).seed)
    use = kernels.in_use(bench.runtime)
    used, backends = kernels_to_gate(bench, use), list[str](kernels.backends)
    if bench.runtime.portable:
        jobs = plan(mode, bench, [*used, MODEL], [use]) + plan(mode, bench, kernels.check, backends)
        backends = backends if kernels.check else [use]
    else:
        jobs = plan(mode, bench, list(dict.fromkeys([*used, *kernels.check, MODEL])), backends)
    outcomes = run_jobs(jobs)
    write_table(table, outcomes)
    # As the receipt has it, with no place outside the project.
    paths = {"tiny": Path(TINY_MODEL), "plan": run.inputs.config["kernels"]["plan"]}
    command = check_command(bench.runtime, bench.seed, bench.training, **paths)
    command += " --remote-code" * bench.remote_code + " --quantize nf4" * bench.quantize
    return summarise(outcomes, backends, command)


def _bench(run: Run[Any], seed: int) -> Bench:
    config, folder = run.config, run.input(TINY_MODEL)
    family = family_of(folder)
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
        training=config.train,
        quantize=bool(config.model.quantize),
    )
