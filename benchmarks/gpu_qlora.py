"""A step on a base in NF4 against Unsloth's 4-bit step, on a GPU that is held to 12 GiB."""

import argparse
import gc
import os
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch
from attrs import evolve

from benchmarks import gpu_peers
from benchmarks.gpu_jobs import Job, add_small_card_options, held_to, require_base
from benchmarks.gpu_peers import Timing
from benchmarks.gpu_unsloth import our_step, print_profile, print_table
from harness.config import Runtime
from harness.gates.engine.workers import fresh_processes
from harness.kernels.launch.launches import planned
from harness.kernels.launch.plan import read_plan
from harness.kernels.packages import hide_fla
from harness.models.determinism import set_determinism
from harness.models.loading import load_base
from harness.models.placement import Placement
from harness.models.quantization import SENSITIVE
from harness.training.config import Train

TRAIN = Train(precision="bf16", delta="fused", gradient_checkpointing=True)
OURS = {"ours": TRAIN, "ours, graphs: true": evolve(TRAIN, graphs=True)}


def time_unsloth(packages: Path, base: Path, job: Job) -> tuple[str, Timing]:
    sys.path.insert(0, str(packages))
    os.chdir(packages)  # it writes its compiled modules where it runs
    import_module("unsloth")
    with gpu_peers.compiling_side_by_side():
        model = gpu_peers.unsloth_in_4_bits(base, job).train()
        timing = gpu_peers.warm_up(job, *gpu_peers.peer_step(model, job))()
    return f"unsloth {version('unsloth')}", timing


def time_ours(base: Path, job: Job, train: Train, plan: Path | None) -> Timing:
    set_determinism(Runtime(device="cuda"), seed=0)
    hide_fla()
    gc.collect()
    torch.cuda.empty_cache()
    loaded = load_base(base, head=True, placement=Placement("cuda", SENSITIVE))
    with planned(read_plan(plan, "cuda")), our_step(job, train, loaded) as (step, _, trained):
        return gpu_peers.warm_up(job, step, trained)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_small_card_options(parser)
    parser.add_argument("peers", type=Path, help="a folder with unsloth")
    parser.add_argument("--plan", type=Path, help="from `harness tune`")
    parser.add_argument("--rows", type=int, default=1, help="in a step")
    parser.add_argument("--profile", action="store_true", help="list the kernels by their time")
    given = parser.parse_args()
    base, packages = require_base(given.base), given.peers.resolve()
    job = Job("qwen3.5-9b", given.rows, 2048, 2048, timed_steps=10, warm_up_steps=3)
    search = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": search, "HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    with held_to(given.gib):
        with fresh_processes(1, "0") as pool:
            ours = {
                title: pool.submit(time_ours, base, job, train, given.plan).result()
                for title, train in OURS.items()
            }
        with fresh_processes(1, "0", environment) as pool:
            peer, theirs = pool.submit(time_unsloth, packages, base, job).result()
    print_table(job, timings := {peer: theirs} | ours, [peer])
    for title, timing in timings.items() if given.profile else ():
        print_profile(title, timing)


if __name__ == "__main__":
    main()
