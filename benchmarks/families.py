"""Run the pipeline on each preset: `python -m benchmarks.families [--device cuda] [PRESET ...]`.

Each learns to rewrite dates, in a new project. It is then trained again in a fresh process, which
must give the same receipt. `PRESET+generic` sets `model.family: generic`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from benchmarks.delta_timing import print_header, print_row
from harness.models.families import PRESETS
from harness.receipts.codec import read_receipt

_ON_A_GPU: dict[str, dict[str, Any]] = {
    "runtime": {"device": "cuda"},
    "kernels": {"backends": ["fla"], "use": "fla"},
    "train": {"precision": "bf16", "delta": "fused"},
    "evaluate": {"delta": "fused", "graphs": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="Projects that run side by side.")
    given = parser.parse_args()
    print_header("preset", "gate cases", "kernels", "perplexity: base / adapted", "seconds")
    with ThreadPoolExecutor(given.jobs) as pool:
        passed = list(pool.map(lambda preset: _try(preset, given.device), given.presets))
    sys.exit(0 if all(passed) else 1)


def _try(preset: str, device: str) -> bool:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        try:
            _run(project, "harness", "init")
            _set_up(project, preset, device)
            _run(project, "dvc", "repro")
            parity, repeat, train, scored = (
                read_receipt(project / f"receipts/{name}.json")
                for name in ("parity", "repeat", "train", "evaluate")
            )
            _run(project, "dvc", "repro", "--force", "--single-item", "train")
        except subprocess.CalledProcessError as error:
            print(f"{preset} failed:\n{error.stdout[-2000:]}", flush=True)
            return False
        if read_receipt(project / "receipts/train.json").id != train.id:
            print(f"{preset} failed: a second training gave another receipt", flush=True)
            return False
    score = scored.scoring.heads["completion"]
    print_row(
        preset,
        sum(gate.cases for stage in (parity, repeat) for gate in stage.gating.gates.values()),
        ", ".join(f"{name} {ran.backend}" for name, ran in train.training.backends.items()),
        f"{score.base_perplexity:.0f} / {score.perplexity:.2f}",
        round(time.perf_counter() - start),
    )
    return True


def _set_up(project: Path, preset: str, device: str) -> None:
    days = (date(2000, 1, 1) + timedelta(days=17 * number) for number in range(400))
    rows = "".join(f"{day:%d %B %Y},{day}\n" for day in days)
    (project / "dates.csv").write_text(f"prompt,completion\n{rows}")
    name, _, family = preset.partition("+")
    settings: dict[str, dict[str, Any]] = {
        "runtime": {"threads": 1},
        "kernels": {"check": [], "backends": ["torch"]},
        "data": {"task": "generate", "train": "dates.csv", "validation": None, "test": 0.05},
        "model": {"preset": name, "family": family or "auto"},
        "train": {"steps": 40, "batch": 16, "micro_batch": 8, "dropout": 0.05},
        "evaluate": {"max_new_tokens": 12},
    }
    params = YAML().load(project / "params.yaml")
    for changes in (settings, _ON_A_GPU if device == "cuda" else {}):
        for section, values in changes.items():
            params[section].update(values)
    params["evaluate"]["graphs"] &= not family
    YAML().dump(params, project / "params.yaml")


def _run(project: Path, *command: str) -> None:
    # DVC runs each stage with whichever `python` is on PATH.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [sys.executable, "-m", *command],
        cwd=project,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=True,
    )


if __name__ == "__main__":
    main()
