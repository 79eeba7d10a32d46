"""The tiny model's training step under each way for OpenMP's threads to wait: alone, and busy.

"Busy" is beside a second training with the same setting, and a process that only computes.
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import Executor
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from harness.config import Runtime
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.workers import fresh_processes
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows
from harness.models.determinism import set_determinism
from harness.models.families.qwen3_5 import QWEN_SHAPES
from harness.recording.tuning import SPIN_COUNT, keep_freed_memory
from harness.training.optimizer import Optimizer
from harness.training.step import train_step

SETTINGS = [
    {},
    {"OMP_WAIT_POLICY": "PASSIVE"},
    *({"GOMP_SPINCOUNT": str(count)} for count in (SPIN_COUNT // 10, SPIN_COUNT)),
]
SECONDS = 6.0
_state: dict[str, Any] = {}


def seconds_a_step(seconds: float) -> float:
    bench = Bench(Runtime(threads=2), QWEN_SHAPES["qwen3.5-9b"].for_device("cpu"))
    variant = Variant(bench, "torch", "fp32")
    if not _state:
        keep_freed_memory()
        set_determinism(bench.runtime, seed=0)
        model = _state["model"] = adapted_model(variant)
        _state["optimizer"] = Optimizer(model, 1e-4)
    parts = [draw_rows(*torch.randint(3, 10, (16,)).tolist()) for _ in range(2)]
    times: list[float] = []
    with bound_kernels(variant):
        while sum(times) <= seconds:
            start = time.perf_counter()
            train_step(_state["model"], _state["optimizer"], parts, packed=True)
            times.append(time.perf_counter() - start)
    return statistics.fmean(times)


def together(pools: list[Executor], seconds: float) -> float:
    tasks = [pool.submit(seconds_a_step, seconds) for pool in pools]
    return statistics.fmean(task.result() for task in tasks)


def main() -> None:
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        os.environ.pop(name, None)
    print(f"{'seconds a step':28}{'alone':>8}{'busy':>8}")
    for setting in SETTINGS:
        with ExitStack() as stack:
            pools = [stack.enter_context(fresh_processes(1, "0", setting)) for _ in range(2)]
            for pool in pools:
                together([pool], 0)
            alone = together(pools[:1], SECONDS)
            other = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: ..."]))
            stack.callback(other.kill)
            busy = together(pools, SECONDS)
        title = " ".join(f"{name}={value}" for name, value in setting.items()) or "OpenMP's default"
        print(f"{title:28}{alone:8.3f}{busy:8.3f}", flush=True)


if __name__ == "__main__":
    # By its real name, so that the workers import it and keep its state between tasks.
    import_module("benchmarks.cpu_waiting").main()
