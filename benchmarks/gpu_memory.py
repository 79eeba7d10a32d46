"""The probe's estimate of a step's memory against the measured peak."""

import argparse
import gc
import tempfile
from pathlib import Path

import torch
from attrs import evolve

from benchmarks.delta_timing import print_header, print_row
from benchmarks.gpu_jobs import Job, require_base, save_base
from benchmarks.gpu_unsloth import our_step
from harness.config import Runtime
from harness.kernels.packages import hide_fla
from harness.models.determinism import set_determinism
from harness.models.loading import load_base
from harness.models.placement import Placement
from harness.models.quantization import SENSITIVE
from harness.training.config import Train
from harness.training.memory import GIB, Estimator, Setup

LARGE, SMALL = "qwen3.5-9b", "qwen3.5-0.8b"
KEPT = Train(precision="bf16", delta="fused")
RECOMPUTED = evolve(KEPT, gradient_checkpointing=True)
Case = tuple[str, bool, int, int, Train]
"""The shapes, whether the base is in NF4, the rows, their length, and the settings."""
CASES: dict[str, list[Case]] = {
    "fitted": [
        (LARGE, False, 2, 2048, KEPT),
        (LARGE, False, 8, 2048, RECOMPUTED),
        (LARGE, False, 1, 2048, evolve(KEPT, delta="peft")),
        (LARGE, False, 8, 2048, evolve(RECOMPUTED, delta="peft")),
        (SMALL, False, 1, 1024, evolve(RECOMPUTED, delta="peft")),
    ],
    "held out": [
        (LARGE, True, 1, 2048, RECOMPUTED),
        (LARGE, True, 4, 4096, evolve(RECOMPUTED, rank=64)),
        (LARGE, True, 4, 512, KEPT),
        (SMALL, False, 16, 512, KEPT),
        (SMALL, True, 8, 1024, evolve(KEPT, delta="peft")),
    ],
}


def peak_bytes(base: Path, case: Case) -> int:
    preset, quantized, rows, length, train = case
    gc.collect()
    torch.cuda.empty_cache()
    loaded = load_base(
        base, head=True, placement=Placement("cuda", SENSITIVE if quantized else None)
    )
    with our_step(Job(preset, rows, length, length, 3, 0), train, loaded) as (step, _, _):
        torch.cuda.reset_peak_memory_stats()
        for number in range(3):
            step(number).item()
    return torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="the 9B shapes, which are written here if absent")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    set_determinism(Runtime(device="cuda"), seed=0)
    hide_fla()
    with tempfile.TemporaryDirectory() as scratch:
        bases = {LARGE: require_base(given.base), SMALL: Path(scratch)}
        save_base(SMALL, bases[SMALL])
        print_header("case", "shapes", "base", "tokens", "settings", "estimate", "peak", "ratio")
        for kind, case in ((name, one) for name in given.cases for one in CASES[name]):
            preset, quantized, rows, length, train = case
            setup = Setup(evolve(train, micro_batch=rows), length, quantized, generates=True)
            estimate, peak = (
                Estimator(bases[preset]).estimate(setup),
                peak_bytes(bases[preset], case),
            )
            print_row(
                *(kind, preset, "NF4" if quantized else "BF16", f"{rows} × {length}"),
                f"{train.delta}, rank {train.rank}" + ", recomputed" * train.gradient_checkpointing,
                *(
                    f"{estimate.total / GIB:.2f}",
                    f"{peak / GIB:.2f}",
                    f"{estimate.total / peak:.2f}",
                ),
            )


if __name__ == "__main__":
    main()
