"""Run the speed benchmarks that this machine can, and name the others: `python -m benchmarks`.

The gates' catch rate, their false alarms, `serving` and the spot check are studies, and run alone.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

Command = tuple[list[str], str]
"""A module with its arguments, and what it lacks here."""


def commands(plan: Path) -> list[Command]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gpu = "" if device == "cuda" else "a GPU"
    trained = "" if Path("artifacts/train/adapter").is_dir() else "a finished `make repro`"
    clinc150 = os.environ.get("CLINC150_TRAIN", "")
    return [
        (["harness", "tune", "--output", str(plan)], gpu),
        (["benchmarks.gpu_step", str(plan)], gpu),
        (["benchmarks.gpu_start", str(plan)], gpu),
        (["benchmarks.gpu_families"], gpu),
        (["benchmarks.gpu_unsloth", str(plan)], gpu),
        (["benchmarks.gpu_pipeline"], gpu),
        (["benchmarks.gpu_small_card", str(plan.with_name("base"))], gpu),
        (["benchmarks.gpu_memory", str(plan.with_name("base"))], gpu),
        (["benchmarks.portable_step", "--device", device], ""),
        (["benchmarks.cpu_step", clinc150], "" if clinc150 else "CLINC150_TRAIN, a train.csv"),
        (["benchmarks.cpu_waiting"], ""),
        (["benchmarks.receipt_cost"], trained),
        (["benchmarks.ranks"], ""),
        (["benchmarks.delta_layer", device], ""),
        (["benchmarks.delta_model", device], ""),
        (["benchmarks.decoding", device], ""),
        (["benchmarks.mamba3_speed", "--device", device], ""),
        (["benchmarks.data_scale"], ""),
        (["benchmarks.merge_memory"], ""),
        (["benchmarks.review_commands"], trained),
        (["benchmarks.review_history"], trained),
        (["benchmarks.review_id"], ""),
        (["benchmarks.report_page"], ""),
    ]


def main() -> None:
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for command, lacking in commands(Path(scratch, "kernel-plan.json")):
            print(f"\n## {command[0]}", flush=True)
            if lacking:
                print(f"skipped: it needs {lacking}")
            elif subprocess.run([sys.executable, "-m", *command], check=False).returncode:
                failed.append(command[0])
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
