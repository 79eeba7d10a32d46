"""A step at Qwen3.5-9B's real shapes, with random weights: ours against Unsloth and Liger.

The loss is on every token but the first of 8 rows of 2048, which is the most that the vocabulary
can cost. Our weights must end with the same bits under every memory budget.
"""

import argparse
import gc
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_peers
from benchmarks.gpu_peers import ALPHA, LR, RANK, Step, Timing
from harness.config import Runtime
from harness.data.rows import Row
from harness.gates.engine.workers import fresh_processes
from harness.kernels.binding import route_attention
from harness.kernels.launch.launches import planned
from harness.kernels.launch.plan import read_plan
from harness.kernels.packages import hide_fla, qwen_module
from harness.models.determinism import set_determinism
from harness.models.families.qwen3_5 import QWEN_SHAPES, Qwen35, tiny_config
from harness.models.heads import NextToken
from harness.models.loading import Base
from harness.recording.process import spare_the_collector
from harness.training.chain import Chain
from harness.training.config import Train
from harness.training.lora import add_lora
from harness.training.optimizer import Optimizer
from harness.training.recompute import GIB, describe_choice, fit_budget, recompute_layers
from harness.training.step import precompile, train_step

VOCABULARY, ROWS, LENGTH, CARD_GIB = 248_320, 8, 2048, 78
BUDGETS = (24.7, 48, CARD_GIB)
BACKENDS = Qwen35().backends("fla", "cuda", "bf16", delta="fused")


def draw_base(layers: int) -> Any:
    shapes = {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
    }
    hide_fla()
    qwen = qwen_module()
    config = qwen.Qwen3_5TextConfig(**tiny_config(QWEN_SHAPES["qwen3.5-9b"], shapes))
    torch.manual_seed(0)
    with torch.device("cuda"):
        return qwen.Qwen3_5ForCausalLM._from_config(config, dtype=torch.bfloat16)


def draw_rows() -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(VOCABULARY), k=LENGTH) for _ in range(ROWS)]


def save_base(folder: Path, layers: int) -> None:
    """With a tokenizer, for Unsloth loads no model without one."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    draw_base(layers).save_pretrained(folder, max_shard_size="5GB")
    special = {f"{kind}_token": f"<{kind}>" for kind in ("pad", "eos", "unk")}
    words = [*special.values(), *map(str, range(len(special), VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def time_peers(packages: Path, layers: int) -> dict[str, Timing]:
    """They warm up side by side, which takes minutes, and are timed one at a time."""
    search = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": search, "HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        base = Path(scratch, "base")
        with fresh_processes(1, "0") as writer:
            writer.submit(save_base, base, layers).result()
        pools = [stack.enter_context(fresh_processes(1, "0", environment)) for _ in gpu_peers.PEERS]
        warming = [
            pool.submit(gpu_peers.prepare, peer, packages, base, draw_rows())
            for pool, peer in zip(pools, gpu_peers.PEERS, strict=True)
        ]
        while wait(warming, timeout=60).not_done:
            for pool in pools:
                pool.submit(int)  # a worker that idles for long is ended, and its model with it
        names = [task.result() for task in warming]
        timings = [pool.submit(gpu_peers.measure).result() for pool in pools]
    return dict(zip(names, timings, strict=True))


@contextmanager
def our_step(layers: int, gib: float | None) -> Iterator[tuple[Step, Chain, int]]:
    """As the train stage has it, with the hash chain. With no budget, gradient checkpointing."""
    gc.collect()
    torch.cuda.empty_cache()
    base = draw_base(layers).requires_grad_(False)
    route_attention(base)
    model = add_lora(Base(base, "model.", {}), NextToken.on(base), rank=RANK, alpha=ALPHA)
    rows = [Row(tokens, {}, start=1) for tokens in draw_rows()]
    recompute_layers(model)
    precompile(model, rows, BACKENDS, packed=True)
    with Qwen35().bind(BACKENDS, "cuda") as usage:
        if gib:
            choice = fit_budget(model, rows, Train(steps=1, batch=ROWS, micro_batch=ROWS), gib)
            print(f"in {gib:g} GiB, {describe_choice(choice)}")
        optimizer = Optimizer(model, LR)
        chain = Chain(optimizer.weights)

        def step() -> float:
            loss = train_step(model, optimizer, [rows], packed=True)
            chain.add(loss, LR)
            return loss.item()

        yield step, chain, len(optimizer.weights)
    usage.require_ran(backward=True)


def time_ours(layers: int, gib: float | None, *, profile: bool) -> tuple[Timing, str]:
    with our_step(layers, gib) as (step, chain, trained):
        timing = gpu_peers.warm_up(step, trained)()
        link = chain.settle()[-1].link
        if profile:
            print_profile(step)
    return timing, link


def print_profile(step: Step) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(f"{sum(kernel.self_device_time_total for kernel in kernels) / 1000:7.1f} ms in kernels")
    for kernel in kernels:
        if (milliseconds := kernel.self_device_time_total / 1000) >= 1:
            print(f"{milliseconds:7.1f} ms {kernel.count:5} × {kernel.key[:130]}")


def print_table(timings: dict[str, Timing], peers: list[str]) -> None:
    # Not at the top: the peers' processes must import their own packages before PEFT.
    from benchmarks.delta_timing import print_header, print_row

    medians = {name: statistics.median(timing.seconds) for name, timing in timings.items()}
    fastest = min((medians[name] for name in peers), default=None)
    print_header("", "seconds a step", "fastest peer ÷ this", "peak GiB", "loss", "trained")
    for name, timing in timings.items():
        print_row(
            name,
            f"{medians[name]:.3f} ({min(timing.seconds):.3f}–{max(timing.seconds):.3f})",
            f"{fastest / medians[name]:.2f}" if fastest else "",
            f"{timing.peak_gib:.1f}",
            f"{timing.first_loss:.3f} → {timing.last_loss:.3f}",
            f"{timing.trained:,}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path, nargs="?", help="from `harness tune`")
    parser.add_argument("--peers", type=Path, help="a folder with unsloth and liger-kernel")
    parser.add_argument("--budgets", type=float, nargs="*", default=BUDGETS, metavar="GIB")
    parser.add_argument("--layers", type=int, choices=range(4, 33, 4), default=32)
    parser.add_argument("--profile", action="store_true", help="list our kernels by their time")
    given = parser.parse_args()
    # The peers come first, so that they inherit none of our settings.
    timings = time_peers(given.peers.resolve(), given.layers) if given.peers else {}
    peers, links = list(timings), set()
    spare_the_collector()  # as in a stage, and in the peers' processes
    set_determinism(Runtime(device="cuda"), seed=0)
    card = torch.cuda.get_device_properties(0)
    torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_GIB * GIB / card.total_memory))
    print(f"{card.name}, torch {torch.__version__}, {gpu_peers.TIMED_STEPS} timed steps")
    try:
        with planned(read_plan(given.plan, "cuda")):
            for gib in (None, *given.budgets):
                name = f"ours, memory_gib: {gib:g}" if gib else "ours, gradient_checkpointing"
                timings[name], link = time_ours(given.layers, gib, profile=given.profile)
                links.add(link)
                if gib and timings[name].peak_gib > gib:
                    sys.exit(f"{name}: over its budget")
    finally:
        print_table(timings, peers)
    if len(links) > 1:
        sys.exit("our weights differ between the budgets")
    print(f"\nEach of our runs ends its hash chain at {links.pop()[:16]}.")


if __name__ == "__main__":
    main()
