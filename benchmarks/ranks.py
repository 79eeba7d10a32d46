"""What summing gradients in one fixed order costs beside plain DDP, on gloo.

Usage: python -m benchmarks.ranks [RANKS]. Each rank takes one core.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from harness.config import Runtime
from harness.data.batches import collate
from harness.data.rows import Row
from harness.models.determinism import set_determinism
from harness.models.distributed import Team, is_under_torchrun, joined, restart_under_torchrun
from harness.models.families.qwen3_5 import QWEN_SHAPES, Qwen35, build_tiny, save_tiny
from harness.models.heads import Heads, ModelWithHead, summed_loss
from harness.models.loading import load_base
from harness.training.lora import add_lora, trainable
from harness.training.optimizer import Optimizer
from harness.training.step import count_present_labels, train_step

ROUNDS, STEPS_A_ROUND, ROWS, TOKENS, LR = 7, 3, 8, 16, 1e-3
Parts = list[list[Row]]


def plain_ddp(model: ModelWithHead, parts: Parts, team: Team) -> Callable[[], object]:
    """With one all-reduce a step, overlapped with the last backward."""
    wrapped, tensors = DistributedDataParallel(model), list(trainable(model).values())
    optimizer = torch.optim.AdamW(tensors, lr=LR, weight_decay=0.0, fused=True)
    own = parts[team.rank :: team.size]
    counts = count_present_labels(row for part in own for row in part)

    def step() -> None:
        for part in own:
            batch = collate(part, "cpu", packed=True)
            with nullcontext() if part is own[-1] else wrapped.no_sync():
                logits = wrapped(batch.tokens, batch.places, batch.packing)
                summed_loss(logits, batch.labels, counts).backward()
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_order(model: ModelWithHead, parts: Parts, team: Team) -> Callable[[], object]:
    optimizer = Optimizer(model, LR)
    return lambda: train_step(model, optimizer, parts, packed=True, team=team)


def seconds(step: Callable[[], object]) -> float:
    distributed.barrier()
    start = time.perf_counter()
    for _ in range(STEPS_A_ROUND):
        step()
    distributed.barrier()
    return (time.perf_counter() - start) / STEPS_A_ROUND


def compare(folder: Path, team: Team, rank: int, each: int) -> str:
    parts = [
        [Row(torch.randint(1, 999, (TOKENS,)).tolist(), {"class": row}) for row in range(ROWS)]
        for _ in range(each * team.size)
    ]
    steps = []
    for contender in (plain_ddp, in_order):
        base = load_base(folder).place("cpu", "fp32")
        model = add_lora(base, Heads.on(base.model, {"class": ROWS}), rank=rank, alpha=rank)
        steps.append(contender(model, parts, team))
    with Qwen35().bind(Qwen35().backends("torch", "cpu", "fp32"), "cpu"):
        _, *times = [[seconds(step) for step in steps] for _ in range(1 + ROUNDS)]
    ratios = [own / ddp for ddp, own in times]
    megabytes = sum(tensor.nbytes for tensor in trainable(model).values()) / 1e6
    return (
        f"{team.size} ranks, {megabytes:.1f} MB of gradient, {each} micro-batches a rank: "
        f"{statistics.median(ratios):.2f}× DDP's time ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"which is {statistics.median(ddp for ddp, _ in times) * 1e3:.0f} ms"
    )


def main() -> None:
    if not is_under_torchrun():
        restart_under_torchrun(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
    set_determinism(Runtime(threads=1), seed=0)
    shapes = QWEN_SHAPES["qwen3.5-9b"].for_device("cpu")
    with joined("cpu") as team, tempfile.TemporaryDirectory() as folder:
        save_tiny(build_tiny(shapes, 0), shapes, Path(folder))
        for rank, each in ((8, 1), (8, 4), (128, 1), (128, 4)):
            line = compare(Path(folder), team, rank, each)
            if team.leads:
                print(line)


if __name__ == "__main__":
    main()
