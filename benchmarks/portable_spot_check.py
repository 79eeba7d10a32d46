"""Train a base of Qwen3.5-0.8B's shapes portably on one machine, and spot-check it on another.

Each machine draws the base from a seed, so only the folder `project` has to travel.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.gpu_jobs import settings_of
from benchmarks.timed_repro import environment
from harness.data.tokens import END, TOKENIZER_FILE, train_tokenizer
from harness.identity.base import CONFIG, TOKENIZER_CONFIG
from harness.kernels.packages import hide_fla
from harness.kernels.portable.mode import portable_arithmetic
from harness.models.families.qwen3_5 import QWEN_SHAPES, build_tiny, tiny_config
from harness.project.params import read_mapping

PRESET = "qwen3.5-0.8b"
# At this rank, a snapshot takes 8 MB.
TRAIN = {"rank": 1, "alpha": 2, "steps": 6, "snapshot_every": 2, "batch": 4, "micro_batch": 4}


def draw_base(folder: Path) -> None:
    """No file is written by transformers, whose bytes would depend on its version."""
    hide_fla()
    shapes, settings = QWEN_SHAPES[PRESET], settings_of(PRESET)
    with portable_arithmetic():
        tensors = build_tiny(shapes, 0, settings).state_dict()
    del tensors["lm_head.weight"]  # it is tied
    folder.mkdir(parents=True)
    (folder / CONFIG).write_text(json.dumps(tiny_config(shapes, settings)))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(tokenizer))
    train_tokenizer([]).save(str(folder / TOKENIZER_FILE))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def run(folder: Path, *command: str) -> None:
    start = time.perf_counter()
    if subprocess.run(command, cwd=folder, env=environment(), check=False).returncode:
        sys.exit(f"{' '.join(command)} failed")
    print(f"{' '.join(command[-3:])}: {time.perf_counter() - start:.0f} s")


def train(folder: Path, device: str) -> None:
    run(folder, sys.executable, "-m", "harness", "init", "project")
    params = read_mapping(file := folder / "project/params.yaml")
    params["runtime"] |= {"device": device, "portable": True}
    params["kernels"]["check"], params["model"]["base"] = [], "../base"
    params["train"] |= TRAIN | {"lr": 1e-4, "graphs": True, "packing": False}
    file.write_text(json.dumps(params))
    run(file.parent, sys.executable, "-m", "dvc", "repro", "train")
    run(file.parent, "git", "add", "--all")
    run(file.parent, "git", "commit", "--quiet", "--message=Train")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=("train", "check"))
    parser.add_argument("folder", type=Path, help="it gets the base, beside the project")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="to train on")
    given = parser.parse_args()
    if not (given.folder / "base").exists():
        draw_base(given.folder / "base")
    if given.role == "train":
        train(given.folder, given.device)
    else:
        run(given.folder / "project", "harness", "replay", "--sample", "2")


if __name__ == "__main__":
    main()
