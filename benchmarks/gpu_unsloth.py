"""A training step against Unsloth's and Liger's, on long rows and on short ones.

On long rows, our weights must end with the same bits under every memory budget.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from benchmarks import gpu_peers
from benchmarks.gpu_jobs import JOBS, Job, draw_base, save_base
from benchmarks.gpu_peers import ALPHA, LR, Step, Timing
from harness.config import Runtime
from harness.config.structuring import structure
from harness.data.rows import Row
from harness.gates.engine.workers import fresh_processes
from harness.kernels.binding import route_attention
from harness.kernels.launch.launches import planned
from harness.kernels.launch.plan import read_plan
from harness.models.determinism import set_determinism
from harness.models.families.qwen3_5 import Qwen35
from harness.models.heads import NextToken
from harness.models.loading import Base
from harness.recording.tuning import spare_the_collector
from harness.training.chain import Chain
from harness.training.config import Train
from harness.training.graphs import Graphs
from harness.training.lora import add_lora
from harness.training.memory import GIB
from harness.training.optimizer import Optimizer
from harness.training.recompute import describe_choice, fit_budget, recompute_layers
from harness.training.step import precompile, train_step

CARD_GIB = 78
PEERS = {"long": ("unsloth", "liger_kernel"), "short": ("unsloth",)}
SETTINGS: dict[str, list[dict[str, float]]] = {
    "long": [{"gradient_checkpointing": True}, {"memory_gib": CARD_GIB}],
    "short": [{"graphs": False}, {"graphs": True}],
}
Timings = dict[str, Timing]


def time_peers(packages: Path, name: str) -> Timings:
    """They warm up side by side, which takes minutes, and are timed one at a time."""
    search = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": search, "HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        base, job = Path(scratch, "base"), JOBS[name]
        with fresh_processes(1, "0") as writer:
            writer.submit(save_base, job.preset, base).result()
        pools = [stack.enter_context(fresh_processes(1, "0", environment)) for _ in PEERS[name]]
        warming = [
            pool.submit(gpu_peers.prepare, peer, packages, base, job)
            for pool, peer in zip(pools, PEERS[name], strict=True)
        ]
        while wait(warming, timeout=60).not_done:
            for pool in pools:
                pool.submit(int)  # a worker that idles for long is ended, and its model with it
        titles = [task.result() for task in warming]
        timings = [pool.submit(gpu_peers.measure).result() for pool in pools]
    return dict(zip(titles, timings, strict=True))


@contextmanager
def our_step(job: Job, config: Train, base: Base) -> Iterator[tuple[Step, Chain, int]]:
    """As the train stage has it, with the hash chain."""
    backends = Qwen35().backends("fla", "cuda", "bf16", config.delta)
    model = add_lora(base, NextToken.on(base.model), rank=config.rank, alpha=ALPHA)
    batches = [[Row(tokens, {}, start=1) for tokens in batch] for batch in job.batches()]
    if config.gradient_checkpointing or config.memory_gib:
        recompute_layers(model, graphs=config.graphs)
    precompile(model, batches[0], backends, packed=True)
    with Qwen35().bind(backends, "cuda") as usage:
        if gib := config.memory_gib:
            print(f"in {gib:g} GiB, {describe_choice(fit_budget(model, batches[0], config, gib))}")
        optimizer = Optimizer(model, LR)
        chain, graphs = Chain(optimizer.weights), Graphs(model, usage) if config.graphs else None

        def step(number: int) -> torch.Tensor:
            loss = train_step(model, optimizer, [batches[number]], packed=True, graphs=graphs)
            chain.add(loss, LR)
            return loss

        yield step, chain, len(optimizer.weights)
    usage.require_ran(backward=True)
    if graphs:
        print(f"{len(graphs.captured)} buckets were captured")


def time_ours(job: Job, config: Train) -> tuple[Timing, str]:
    gc.collect()
    torch.cuda.empty_cache()
    base = draw_base(job.preset).requires_grad_(False)
    route_attention(base)
    with our_step(job, config, Base(base, "model.", {})) as (step, chain, trained):
        return gpu_peers.warm_up(job, step, trained)(), chain.settle()[-1].link


def race(name: str, peers: Timings, *, profile: bool) -> None:
    job, timings, links = JOBS[name], dict(peers), set()
    fixed = {"steps": 1, "batch": job.rows, "micro_batch": job.rows, "precision": "bf16"}
    try:
        for setting in SETTINGS[name]:
            config = structure(fixed | {"delta": "fused"} | setting, Train)
            title = "ours, " + ", ".join(f"{key}: {value}" for key, value in setting.items())
            timings[title], link = time_ours(job, config)
            links.add(link)
            if config.memory_gib and timings[title].peak_gib > config.memory_gib:
                sys.exit(f"{title}: over its budget")
    finally:
        print_table(job, timings, list(peers))
        for title, timing in timings.items() if profile else ():
            print_profile(title, timing)
    if not job.is_uneven and len(links) > 1:
        sys.exit("our weights differ between the budgets")


def print_profile(title: str, timing: Timing) -> None:
    print(f"\n{title}")
    for kernel, (seconds, count) in sorted(timing.kernels.items(), key=lambda item: -item[1][0]):
        if seconds >= statistics.fmean(timing.seconds) / 1000:
            print(f"{1000 * seconds:7.1f} ms {count:5} × {kernel[:130]}")


def print_table(job: Job, timings: Timings, peers: list[str]) -> None:
    # Not at the top: the peers' processes must import their own packages before PEFT.
    from benchmarks.delta_timing import print_header, print_row

    means = {name: statistics.fmean(timing.seconds) for name, timing in timings.items()}
    tokens = statistics.fmean(sum(map(len, batch)) for batch in job.batches())
    fastest = min((means[name] for name in peers), default=None)
    columns = ("seconds a step", "tokens a second", "fastest peer ÷ this", "GPU busy", "peak GiB")
    print_header(job.preset, *columns, "reserved GiB", "first loss", "trained")
    for name, timing in timings.items():
        print_row(
            name,
            f"{means[name]:.3f} ({min(timing.seconds):.3f}–{max(timing.seconds):.3f})",
            f"{tokens / means[name]:,.0f}",
            f"{fastest / means[name]:.2f}" if fastest else "",
            f"{sum(seconds for seconds, _ in timing.kernels.values()) / means[name]:.0%}",
            f"{timing.peak_gib:.1f}",
            f"{timing.reserved_gib:.1f}",
            f"{timing.first_loss:.3f}",
            f"{timing.trained:,}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path, nargs="?", help="from `harness tune`")
    parser.add_argument("--peers", type=Path, help="a folder with unsloth and liger-kernel")
    parser.add_argument("--rows", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--profile", action="store_true", help="list the kernels by their time")
    given = parser.parse_args()
    # The peers come first, so that they inherit none of our settings.
    peers = {name: time_peers(given.peers.resolve(), name) for name in given.rows if given.peers}
    spare_the_collector()  # as in a stage, and in the peers' processes
    set_determinism(Runtime(device="cuda"), seed=0)
    card = torch.cuda.get_device_properties(0)
    torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_GIB * GIB / card.total_memory))
    print(f"{card.name}, torch {torch.__version__}")
    with planned(read_plan(given.plan, "cuda")):
        for name in given.rows:
            race(name, peers.get(name, {}), profile=given.profile)


if __name__ == "__main__":
    main()
