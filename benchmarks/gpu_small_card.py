"""The whole pipeline on the 9B shapes in NF4, on a GPU that is held to 12 GiB.

Its training then runs again, is killed, and resumes with its base under FSDP2, on the whole GPU.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from ruamel.yaml import YAML

from benchmarks.delta_timing import print_header, print_row
from benchmarks.gpu_jobs import VOCABULARY, add_small_card_options, held_to, require_base
from benchmarks.timed_repro import environment, timed_repro
from harness.receipts.codec import read_receipt

TOKENS, PROMPT, STEPS = 2048, 16, 8


def write_rows(path: Path, count: int) -> None:
    draw = random.Random(path.name)

    def words(count: int) -> str:
        return " ".join(map(str, draw.choices(range(3, VOCABULARY), k=count)))

    rest = TOKENS - PROMPT - 1  # and the end token
    rows = ({"prompt": words(PROMPT), "completion": f" {words(rest)}"} for _ in range(count))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def make_project(root: Path, base: Path) -> None:
    init = [sys.executable, "-m", "harness", "init", "--gpu", root]
    subprocess.run(init, env=environment(), stdout=sys.stderr, check=True)
    write_rows(root / "train.jsonl", 4 * STEPS)
    write_rows(root / "test.jsonl", 2)
    params = YAML(typ="safe").load(root / "params.yaml")
    params["kernels"] |= {"check": [], "backends": ["fla"]}
    params["model"] |= {"base": str(base), "quantize": "nf4"}
    params["data"] = {"task": "generate", "train": "train.jsonl", "test": "test.jsonl"}
    params["data"] |= {"validation": None, "max_tokens": TOKENS}
    params["train"] |= {"steps": STEPS, "batch": 4, "micro_batch": 2, "lr": 1e-4}
    params["train"] |= {"gradient_checkpointing": True, "checkpoint_every": 2}
    params["evaluate"] |= {"batch": 2, "max_new_tokens": 8}
    (root / "params.yaml").write_text(json.dumps(params))


def outcome(root: Path) -> tuple[str, str, dict[str, str], str]:
    train, score = (
        read_receipt(root / f"receipts/{x}.json").results for x in ("train", "evaluate")
    )
    return train["adapter"], train["chain"], score["base"], score["logits"]


def kill_after_a_checkpoint(root: Path, checkpoints: Path) -> None:
    variables = environment(DVC_STAGE="train", HARNESS_CHECKPOINTS=str(checkpoints))
    with subprocess.Popen([sys.executable, "-m", "stages.train"], cwd=root, env=variables) as train:
        while train.poll() is None and not any(checkpoints.rglob("step-*.safetensors")):
            time.sleep(0.05)
        train.kill()
    if train.returncode >= 0:
        sys.exit("the training ended before it could be killed")


def resume_sharded(root: Path, checkpoints: Path) -> None:
    params = json.loads((root / "params.yaml").read_bytes())
    params["train"]["shard_base"], params["evaluate"]["graphs"] = True, False
    (root / "params.yaml").write_text(json.dumps(params))
    timed_repro(root, {"HARNESS_CHECKPOINTS": str(checkpoints)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_small_card_options(parser)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root, checkpoints = Path(scratch, "project"), Path(scratch, "checkpoints")
        make_project(root, require_base(given.base))
        with held_to(given.gib):
            free = torch.cuda.mem_get_info()[0]
            repro = timed_repro(root, {}, card=lambda: free - torch.cuda.mem_get_info()[0])
            print_header("stage", "seconds", "host GiB", "GPU GiB")
            for name, stage in repro.stages.items():
                figures = (stage.seconds, stage.host_gib, stage.card_gib)
                print_row(name, *(f"{figure:.1f}" for figure in figures))
            print(first := outcome(root))
            kill_after_a_checkpoint(root, checkpoints)
        resume_sharded(root, checkpoints)
        if (second := outcome(root)) != first:
            sys.exit(f"killed, resumed and sharded, it gave {second}")
        print("Killed, resumed and sharded, it gave the same adapter, base digests and logits.")


if __name__ == "__main__":
    main()
