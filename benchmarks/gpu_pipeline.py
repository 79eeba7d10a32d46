"""`dvc repro` at Qwen3.5-9B's shapes: the time to the first step, and each stage's cost.

The first project starts with nothing in Triton's cache or in harness's. The second has other rows,
and finds what the first has left.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from ruamel.yaml import YAML

from benchmarks.delta_timing import print_header, print_row
from benchmarks.gpu_jobs import save_base
from benchmarks.timed_repro import Repro, environment, timed_repro
from harness.gates.engine.workers import fresh_processes

ROWS, SCORED = 400, 43
# The first checkpoint shows when the first step ended.
TRAIN = {"steps": 10, "batch": 8, "micro_batch": 8, "lr": 1e-4, "checkpoint_every": 1}


def write_rows(path: Path, count: int) -> None:
    draw = random.Random(str(path.relative_to(path.parents[1])))

    def words(least: int, most: int) -> str:
        return " ".join(map(str, draw.choices(range(3, 2000), k=draw.randint(least, most))))

    rows = ({"prompt": words(100, 900), "completion": f" {words(50, 600)}"} for _ in range(count))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def make_project(root: Path, base: Path) -> None:
    root.mkdir()
    for command in (["git", "init", "-q"], [sys.executable, "-m", "harness", "init", "--gpu"]):
        subprocess.run(command, cwd=root, env=environment(), stdout=sys.stderr, check=True)
    write_rows(root / "train.jsonl", ROWS)
    write_rows(root / "test.jsonl", SCORED)
    params = YAML(typ="safe").load(root / "params.yaml")
    params["model"]["base"] = str(base)
    params["data"] = {"task": "generate", "train": "train.jsonl", "test": "test.jsonl"}
    params["data"] |= {"validation": None, "max_tokens": 2048}
    params["train"] |= TRAIN | {"memory_gib": 48}
    params["evaluate"] |= {"batch": 16, "max_new_tokens": 64}
    (root / "params.yaml").write_text(json.dumps(params))


def measure(root: Path, caches: Path, *flags: str) -> tuple[Repro, float]:
    """With the seconds to the end of the first step."""
    free, checkpoints = torch.cuda.mem_get_info()[0], caches / f"checkpoints-{root.name}"
    start, first_step = time.perf_counter(), list[float]()

    def watch() -> None:
        while not any(checkpoints.rglob("*.safetensors")):
            time.sleep(0.05)
        first_step.append(time.perf_counter() - start)

    threading.Thread(target=watch, daemon=True).start()
    variables = {
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "HARNESS_CACHE": str(caches / "harness"),
        "HARNESS_CHECKPOINTS": str(checkpoints),
        "HARNESS_GATE_CACHE": "on",
    }
    repro = timed_repro(root, variables, *flags, card=lambda: free - torch.cuda.mem_get_info()[0])
    return repro, first_step[0]


def report(title: str, repro: Repro, first_step: float) -> None:
    print_header(title, "seconds", "host GiB", "GPU GiB")
    for name, stage in repro.stages.items():
        print_row(name, f"{stage.seconds:.1f}", f"{stage.host_gib:.1f}", f"{stage.card_gib:.1f}")
    print(f"The first step ended after {first_step:.1f} s, and all after {repro.seconds:.1f} s.")


def main(scratch: Path) -> None:
    base, first, second = (scratch / name for name in ("base", "first", "second"))
    with fresh_processes(1, "0") as writer:
        written = writer.submit(save_base, "qwen3.5-9b", base)
        for root in (first, second):
            make_project(root, base)
        written.result()
    report("first project", *measure(first, scratch))
    report("second project", *measure(second, scratch, "train"))
    for gate in ("parity", "repeat"):
        if len({(root / f"receipts/{gate}.json").read_bytes() for root in (first, second)}) > 1:
            sys.exit(f"the two receipts of {gate} differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="an empty one to work in, and to keep")
    with tempfile.TemporaryDirectory() as folder:
        main((parser.parse_args().folder or Path(folder)).resolve())
