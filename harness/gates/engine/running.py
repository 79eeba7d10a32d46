"""Share the gates' cases out among worker processes."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack

import joblib
import torch
from tqdm import tqdm

from harness.gates import cache
from harness.gates.engine.jobs import (
    GATES,
    Job,
    Outcome,
    could_not_run,
    order_kernels,
    run_job,
    run_once,
    with_fresh_run,
)
from harness.gates.engine.results import blocking
from harness.gates.engine.workers import GATE_ENVIRONMENT, fresh_processes, other_hash_seeds
from harness.gates.kernels import KERNEL_GATES
from harness.kernels.launch import interpreter

# A worker holds about 1 GB of host memory, and on a GPU up to 4.5 GB of the card's.
_MOST_WORKERS = {"cpu": 4, "cuda": 16}
_CARD_BYTES_A_WORKER = 6 << 30

_Task = tuple[Callable[[Job], Outcome], Job]


def run_jobs(jobs: Sequence[Job]) -> dict[Job, Outcome]:
    """The outcomes in the order of the jobs, whichever worker ran them and whenever.

    A failure empties the gate cache.
    """
    device, shares = jobs[0].variant.device, _share_out(_slowest_first(jobs))
    environment = GATE_ENVIRONMENT | (interpreter.ENVIRONMENT if device == "cpu" else {})
    each = _worker_count(device) // len(shares)
    interval = 0.1 if sys.stderr.isatty() else 20
    futures: dict[_Task, Future[Outcome]] = {}
    with (
        tqdm(total=sum(map(len, shares)), desc="gates", unit="case", mininterval=interval) as bar,
        ExitStack() as pools,
    ):
        for tasks, hash_seed in zip(shares, other_hash_seeds(), strict=False):
            count = min(max(each, 1), len(tasks))
            pool = pools.enter_context(fresh_processes(count, hash_seed, environment))
            if device == "cuda":
                for _, job in tasks:
                    # Repeat's kernels are among parity's.
                    if job.mode == "parity" and job.is_triton and GATES[job.gate].compiles_ahead:
                        pool.submit(order_kernels, job)
                tasks.sort(key=lambda task: _readiest_first(task[1]))
            for work, job in tasks:
                futures[work, job] = pool.submit(work, job)
                futures[work, job].add_done_callback(lambda _: bar.update())
            if not each:  # there is room for one worker at a time
                pools.close()
        outcomes = {}
        for job in jobs:
            outcomes[job] = outcome = _outcome(futures[run_job, job])
            if outcome.observation:
                outcomes[job] = with_fresh_run(outcome, _outcome(futures[run_once, job]))
    if blocking(outcomes):
        cache.forget_all()
    return outcomes


def _share_out(jobs: Sequence[Job]) -> list[list[_Task]]:
    """A list for each pool of workers. A repeat case runs once more, in the other pool."""
    if all(job.mode == "parity" for job in jobs):
        return [[(run_job, job) for job in jobs]]
    shares: list[list[_Task]] = [[], []]
    for index, job in enumerate(jobs):
        shares[index % 2].append((run_job, job))
        if job.mode == "repeat":
            shares[1 - index % 2].append((run_once, job))
    return shares


def _outcome(future: "Future[Outcome]") -> Outcome:
    error = future.exception()  # the worker died, as when a kernel writes out of bounds
    return could_not_run(error) if error else future.result()


def _slowest_first(jobs: Sequence[Job]) -> list[Job]:
    """Triton cases first, a gate at a time in turn, so that workers compile different kernels."""
    seen: Counter[str] = Counter()
    order = {}
    for job in jobs:
        order[job] = (not job.is_triton, seen[job.title])
        seen[job.title] += 1
    return sorted(jobs, key=order.__getitem__)


def _readiest_first(job: Job) -> tuple[bool, bool]:
    """Parity's kernels in FP32 are compiled last. A model's cases take longer than a kernel's."""
    waits = job.mode == "parity" and job.is_triton and job.variant.precision == "fp32"
    return waits, job.gate in KERNEL_GATES


def _worker_count(device: str) -> int:
    count = min(joblib.cpu_count(), _MOST_WORKERS[device])
    if device == "cuda":
        count = min(count, max(1, torch.cuda.mem_get_info()[0] // _CARD_BYTES_A_WORKER))
    return count
