"""Put a planted fault before the gates, in the processes that they would run in."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from attrs import evolve, frozen
from torch import Tensor

from benchmarks.faults.catalogue import FAULTS
from harness.config import Runtime
from harness.gates import parity
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import Job, Outcome, plan, run_job, run_once, with_fresh_run
from harness.gates.engine.report import Figure, relative_difference
from harness.gates.engine.workers import GATE_ENVIRONMENT, fresh_processes, other_hash_seeds
from harness.kernels.launch.interpreter import ENVIRONMENT
from harness.models.families import PRESETS, family_of
from harness.models.families.qwen3_5 import QWEN_SHAPES

BENCH = Bench(Runtime(threads=1), QWEN_SHAPES["qwen3.5-9b"].for_device("cpu"))

# The fixed FP32 ceilings, on whole tensors, that the calibrated and tightened bounds replace.
_OUTPUT_CEILING, _GRADIENT_CEILING = 1e-3, 1e-2
_MODEL_CEILINGS = {
    "padding": {"relative difference": 1e-4},
    "loss-split": {"relative difference": 1e-3, "1 - cosine": 1e-4},
    "gradient-parity": {
        "relative difference": 1e-2,
        "1 - cosine": 1e-3,
        "norm ratio off 1 by": 1e-2,
    },
    "attention": {"worst element": 2e-2},
}


@frozen
class Trial:
    here: Executor
    fresh: Executor

    def run(self, fault: str | None, job: Job) -> tuple[Outcome, bool]:
        """The case's outcome, and whether the fixed ceilings alone would have failed it."""
        outcome, over_ceiling = self.here.submit(_attempt, run_job, fault, job).result()
        if outcome.observation:
            fresh, _ = self.fresh.submit(_attempt, run_once, fault, job).result()
            outcome = with_fresh_run(outcome, fresh)
        return outcome, over_ceiling


@contextmanager
def open_trial() -> Iterator[Trial]:
    environment, (first, second) = GATE_ENVIRONMENT | ENVIRONMENT, other_hash_seeds()
    with (
        fresh_processes(1, first, environment) as here,
        fresh_processes(1, second, environment) as fresh,
    ):
        yield Trial(here, fresh)


def cases_over(fault: str) -> list[Job]:
    """All the FP32 cases of the gates over the faulty function, in their usual order."""
    site = FAULTS[fault].site
    bench = evolve(bench_of(site.preset) if site.preset else BENCH, training=site.training)
    return [
        job
        for mode in ("parity", "repeat")
        for job in plan(mode, bench, [site.kernel], ["torch", "fla"])
        if (job.variant.backend, job.variant.precision) == (site.backend, "fp32")
        and fnmatchcase(job.name, site.cases)
    ]


@cache
def bench_of(preset: str) -> Bench:
    """`+generic` after its name chooses that family."""
    name, _, generic = preset.partition("+")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    family = family_of(PRESETS[name], generic=bool(generic))
    shapes = family.write_preset(PRESETS[name], folder, "cpu", 0)
    return evolve(BENCH, shapes=shapes, tiny=folder, family=family_of(folder))


def _attempt(task: Callable[[Job], Outcome], fault: str | None, job: Job) -> tuple[Outcome, bool]:
    if fault is None:
        return task(job), False
    over_ceiling = []
    measure = parity._Judge._measure

    def measure_both_ways(judge: Any, name: str, found: Tensor, expected: Tensor) -> Figure:
        ceiling = _GRADIENT_CEILING if name.startswith("d") else _OUTPUT_CEILING
        if name not in judge.zero:
            over_ceiling.append(not relative_difference("", found, expected, ceiling).passed)
        return measure(judge, name, found, expected)

    with FAULTS[fault].planted(), patch.object(parity._Judge, "_measure", measure_both_ways):
        outcome = task(job)
    if job.mode == "parity":
        over_ceiling += [_over_ceiling(job, figure) for figure in outcome.report.failures]
    return outcome, any(over_ceiling)


def _over_ceiling(job: Job, figure: Figure) -> bool:
    if figure.measure == "relative error" or figure.tensor == "back end" or job.gate == "training":
        return False
    if figure.tensor in ("logits", "loss") and figure.bound:
        return not figure.value <= _OUTPUT_CEILING
    return not figure.value <= _MODEL_CEILINGS.get(job.gate, {}).get(figure.measure, 0)
