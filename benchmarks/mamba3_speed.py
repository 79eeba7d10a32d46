"""Chunked Mamba-3 against its recurrence: `python -m benchmarks.mamba3_speed`."""

import argparse
import statistics
import time
from functools import partial

import torch
from attrs import evolve

from harness.config import Runtime
from harness.gates.engine.execution import Function, Inputs, Workload, run_function
from harness.gates.engine.gate import Bench, Variant
from harness.gates.kernels.mamba3 import GROUPED, LARGE, draw
from harness.kernels import mamba3, references
from harness.models.families.qwen3_5 import QWEN_SHAPES

_ROUNDS = 7


def seconds(function: Function, inputs: Inputs) -> float:
    started = time.perf_counter()
    run_function(Workload(function, inputs))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def saved_bytes(inputs: dict[str, torch.Tensor]) -> int:
    """What the forward keeps for the backward."""
    storages = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        mamba3.forward(**{name: x.requires_grad_() for name, x in inputs.items()})
    return sum(storages.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    runtime = Runtime(parser.parse_args().device)
    variant = Variant(Bench(runtime, QWEN_SHAPES["qwen3.5-9b"]), "torch", "fp32")
    torch.set_num_threads(runtime.threads)
    torch.manual_seed(0)
    for case in (LARGE, GROUPED):
        inputs, chunked = draw(case, variant), partial(mamba3.forward, chunk_size=case.chunk)
        _, *rounds = [
            (seconds(references.mamba3, inputs), seconds(chunked, inputs))
            for _ in range(_ROUNDS + 1)
        ]
        ratios = [slow / fast for slow, fast in rounds]
        print(
            f"S={case.length} H={case.heads}: {statistics.median(ratios):.1f} times as fast "
            f"({min(ratios):.1f} to {max(ratios):.1f}); "
            f"chunked {statistics.median(fast for _, fast in rounds) * 1000:.0f} ms"
        )
    short, long = (saved_bytes(draw(evolve(GROUPED, length=n), variant)) for n in (256, 2048))
    print(f"8 times the length keeps {long / short:.2f} times the memory")


if __name__ == "__main__":
    main()
