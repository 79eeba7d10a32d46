"""Plan the gates' cases, and run them in worker processes."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import joblib
import torch
from attrs import evolve
from tqdm import tqdm

from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import GATES, Job, Mode, Outcome, could_not_run, run_job, run_once
from harness.gates.engine.workers import GATE_ENVIRONMENT, fresh_processes, other_hash_seeds
from harness.gates.model import MODEL_GATES
from harness.gates.repeat import FRESH, compare_bits
from harness.kernels.launch import interpreter

MODEL = "model"
"""Stands for all the model gates, where kernels are named."""

# A worker holds about 1 GB of host memory, and on a GPU up to 4.5 GB of the card's.
_MOST_WORKERS = {"cpu": 4, "cuda": 16}
_CARD_BYTES_A_WORKER = 6 << 30


def plan(mode: Mode, bench: Bench, kernels: Sequence[str], backends: Sequence[str]) -> list[Job]:
    gates = [gate for name in kernels for gate in (MODEL_GATES if name == MODEL else [GATES[name]])]
    jobs = []
    for gate in gates:
        # A decoder of attention alone has no kernel of fla's, whatever is asked for.
        is_plain = gate in MODEL_GATES and not bench.family.has_own_kernels
        wanted = list(dict.fromkeys(["torch", *backends])) if is_plain else backends
        for backend, precision in gate.variants(bench.runtime.device, wanted):
            if is_plain and backend == "fla":
                continue
            variant = Variant(bench, backend, precision)
            cases = gate.parity(variant) if mode == "parity" else gate.repeat(variant)
            jobs += [Job(mode, gate.name, case, variant, case in gate.advisory) for case in cases]
    return jobs


def run_jobs(jobs: Sequence[Job]) -> dict[Job, Outcome]:
    """The outcomes in the order of the jobs, whichever worker ran them and whenever."""
    device = jobs[0].variant.device
    environment = GATE_ENVIRONMENT | (interpreter.ENVIRONMENT if device == "cpu" else {})
    repeats = [job for job in jobs if job.mode == "repeat"]
    workers, hash_seeds = _worker_count(device), other_hash_seeds()
    interval = 0.1 if sys.stderr.isatty() else 20
    progress = tqdm(total=len(jobs) + len(repeats), desc="gates", unit="case", mininterval=interval)

    def run_all(
        task: Callable[[Job], Outcome], jobs: Sequence[Job], hash_seed: str
    ) -> dict[Job, Outcome]:
        with fresh_processes(min(workers, len(jobs)), hash_seed, environment) as pool:
            futures = {job: pool.submit(task, job) for job in _slowest_first(jobs)}
            for future in futures.values():
                future.add_done_callback(lambda _: progress.update())
            return {job: _outcome(futures[job]) for job in jobs}

    with progress:
        outcomes = run_all(run_job, jobs, hash_seeds[0])
        if started := [job for job in repeats if outcomes[job].observation]:
            for job, fresh in run_all(run_once, started, hash_seeds[1]).items():
                outcomes[job] = with_fresh_run(outcomes[job], fresh)
    return outcomes


def with_fresh_run(outcome: Outcome, fresh: Outcome) -> Outcome:
    figures = [*outcome.report.figures, *fresh.report.figures]
    if outcome.observation and fresh.observation:
        figures += compare_bits(outcome.observation, fresh.observation, FRESH)
    report = evolve(outcome.report, figures=tuple(figures))
    obstacle = fresh.obstacle and f"in {FRESH}: {fresh.obstacle}"
    return evolve(outcome, report=report, obstacle=obstacle, observation=None)


def _outcome(future: "Future[Outcome]") -> Outcome:
    error = future.exception()  # the worker died, as when a kernel writes out of bounds
    return could_not_run(error) if error else future.result()


def _slowest_first(jobs: Sequence[Job]) -> list[Job]:
    """Triton cases first, a gate at a time in turn, so that workers compile different kernels."""
    seen: Counter[str] = Counter()
    order = {}
    for job in jobs:
        order[job] = (job.variant.backend not in GATES[job.gate].triton, seen[job.title])
        seen[job.title] += 1
    return sorted(jobs, key=order.__getitem__)


def _worker_count(device: str) -> int:
    count = min(joblib.cpu_count(), _MOST_WORKERS[device])
    if device == "cuda":
        count = min(count, max(1, torch.cuda.mem_get_info()[0] // _CARD_BYTES_A_WORKER))
    return count
