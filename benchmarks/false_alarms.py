"""Run parity on healthy kernels with many seeds: `python -m benchmarks.false_alarms`.

The repeat gate has no bound for a seed to be unlucky with.
"""

import argparse
import sys

from attrs import evolve

from benchmarks.faults.trial import bench_of
from harness.config import Runtime
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import MODEL, plan
from harness.gates.engine.results import blocking, check_command, describe
from harness.gates.engine.running import run_jobs
from harness.gates.kernels import KERNEL_GATES
from harness.models.determinism import set_determinism
from harness.models.families.qwen3_5 import QWEN_SHAPES

_SEEDS_AT_A_TIME = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--kernel", action="append", help="Or model. Default: all.")
    parser.add_argument("--preset", help="For the model gates, on a CPU. Default: Qwen3.5's.")
    parser.add_argument("--backend", action="append", help="Default: torch and fla.")
    options = parser.parse_args()
    runtime = Runtime(options.device, threads=1)
    set_determinism(runtime, 0)
    shapes = QWEN_SHAPES["qwen3.5-9b"].for_device(options.device)
    first_bench = bench_of(options.preset) if options.preset else Bench(runtime, shapes)
    kernels = options.kernel or [*KERNEL_GATES, MODEL]
    backends = options.backend or ["torch", "fla"]

    cases = alarms = 0
    closest: dict[str, float] = {}
    for first in range(0, options.seeds, _SEEDS_AT_A_TIME):
        seeds = range(first, min(first + _SEEDS_AT_A_TIME, options.seeds))
        benches = [evolve(first_bench, seed=seed) for seed in seeds]
        outcomes = run_jobs(
            [job for one in benches for job in plan("parity", one, kernels, backends)]
        )
        for job in blocking(outcomes):
            alarms += 1
            bench = job.variant.bench
            print(describe(job, outcomes[job], check_command(runtime, bench.seed, bench.training)))
        for job, outcome in outcomes.items():
            if outcome.report.figures:
                share = outcome.report.worst.share_of_bound
                closest[job.title] = max(closest.get(job.title, 0), share)
        cases += len(outcomes)
        nearest = max(closest, key=closest.__getitem__)
        print(
            f"{seeds.stop} seeds, {cases} cases, {alarms} false alarms; "
            f"{nearest} came closest, at {closest[nearest]:.0%} of its bound",
            flush=True,
        )

    print("\n| gate | closest to its bound |\n| --- | --- |")
    for title, share in closest.items():
        print(f"| {title} | {share:.1%} |")
    sys.exit(1 if alarms else 0)


if __name__ == "__main__":
    main()
