"""A training step in portable arithmetic against the same step in the ordinary one.

On a CPU the ordinary step is in FP32, and on a GPU in BF16 with the fused kernels. "Products" is
the time that BLAS takes for the portable step's matrix products alone, in float64.
"""

import argparse
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.review_timing import spread
from harness.config import TINY_VOCABULARY, Runtime
from harness.data.rows import Row
from harness.kernels.packages import hide_fla
from harness.kernels.patching import replaced
from harness.kernels.portable import PORTABLE, fused, sums
from harness.kernels.portable.mode import portable_arithmetic
from harness.kernels.usage import Usage
from harness.models.determinism import set_determinism
from harness.models.families import PRESETS, family_of
from harness.models.heads import Heads
from harness.models.loading import load_base
from harness.recording.tuning import keep_freed_memory
from harness.training.graphs import Graphs
from harness.training.lora import add_lora
from harness.training.optimizer import Optimizer
from harness.training.step import train_step

ROUNDS = 11
Work = Callable[[], object]


def make_step(
    folder: Path, use: str, device: str, rows: list[Row], *, graphs: bool = False
) -> Work:
    precision = "fp32" if use == PORTABLE or device == "cpu" else "bf16"
    delta = "fused" if use == "fla" else "peft"
    base = load_base(folder).place(device, precision)
    model = add_lora(base, Heads.on(base.model, {"label": 8}), rank=8, alpha=16)
    optimizer = Optimizer(model, 1e-4)
    backends = base.family.backends(use, device, precision, delta)
    replay = Graphs(model, Usage(backends)) if graphs else None

    def step() -> None:
        with portable_arithmetic(enabled=use == PORTABLE), base.family.bind(backends, device):
            train_step(model, optimizer, [rows], packed=True, graphs=replay)

    return step


def products_of(step: Work, device: str) -> Work:
    seen = Counter[tuple[torch.Size, torch.Size]]()

    def counted(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
            seen[a.shape, b.shape] += 1
            return multiply(a, b, *rest)

        return run

    with (
        replaced(sums, _exact_product=counted(sums._exact_product)),
        replaced(fused, product=counted(fused.product)),
    ):
        step()
    operands = [
        (count, *(torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes))
        for shapes, count in seen.items()
    ]
    return lambda: [(a @ b).shape for count, a, b in operands for _ in range(count)]


def seconds(work: Work, device: str) -> float:
    start = time.perf_counter()
    work()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main(folder: Path, device: str, count: int, tokens: int) -> None:
    rows = [Row(torch.randint(TINY_VOCABULARY, (tokens,)).tolist(), {"label": 0})] * count
    uses = {"ordinary": "fla" if device == "cuda" else "torch", "portable": PORTABLE}
    works = {name: make_step(folder, use, device, rows) for name, use in uses.items()}
    works["products"] = products_of(works["portable"], device)
    pairs = [("portable", "ordinary"), ("portable", "products")]
    if device == "cuda":
        for name, use in uses.items():
            works[f"{name} with graphs"] = make_step(folder, use, device, rows, graphs=True)
        pairs += [("portable with graphs", other) for other in ("ordinary with graphs", "products")]
    _, *rounds = (
        {name: seconds(work, device) for name, work in works.items()} for _ in range(1 + ROUNDS)
    )
    for name in works:
        print(f"{name}: {statistics.median(times[name] for times in rounds):.3f} s")
    for one, other in pairs:
        print(f"{one} ÷ {other}: {spread([times[one] / times[other] for times in rounds])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, nargs="?", help="by default, the tiny one")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    given = parser.parse_args()
    set_determinism(Runtime(given.device), seed=0)
    keep_freed_memory()
    hide_fla()
    with tempfile.TemporaryDirectory() as scratch:
        if not given.base:
            preset = PRESETS["qwen3.5-9b"]
            family_of(preset).write_preset(preset, Path(scratch), "cpu", 0)
        main(given.base or Path(scratch), given.device, given.rows, given.tokens)
