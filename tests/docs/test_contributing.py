"""The worked examples of CONTRIBUTING.md, applied to a copy of the repository."""

import json
import re
import shutil
import subprocess

import pytest

from harness.receipts.codec import read_receipt
from tests.docs.pages import ROOT, parse
from tests.models.checkpoints import write_checkpoint
from tests.pipeline.driving import run, set_params

pytestmark = pytest.mark.xdist_group("contributing")


def apply_diff(text, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines()
        old, new = ("\n".join(x[1:] for x in lines if x[0] != mark) for mark in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    project = tmp_path_factory.mktemp("contributing")
    for name in ("harness", "stages"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("dvc.yaml", "params.yaml", ".dvcignore", ".gitignore"):
        shutil.copy(ROOT / name, project)
    for block in parse((ROOT / "CONTRIBUTING.md").read_text()):
        if titled := re.fullmatch(r'(python|diff) title="(.*)"', block.info):
            file, is_new = project / titled[2], titled[1] == "python"
            file.write_text(
                block.content if is_new else apply_diff(file.read_text(), block.content)
            )
    return project


def test_the_new_family_trains_on_the_new_task_behind_the_new_gate(extended, tmp_path):
    write_checkpoint(tmp_path, "gpt2")
    (extended / "rows.csv").write_text("text\n" + "".join(f"{n:03}yes\n" for n in range(40)))
    set_params(
        extended,
        runtime={"threads": 1},
        model={"base": str(tmp_path)},
        kernels={"check": ["softcap"], "backends": ["torch"]},
        data={"task": "continue", "train": "rows.csv", "text": "text"}
        | {"test": 0.2, "validation": None},
        train={"steps": 12, "batch": 4, "lr": 0.01},
    )
    subprocess.run(["git", "init", "-q"], cwd=extended, check=True)
    for command in ("init", "repro"):
        done = run(extended, "dvc", command)
        assert done.returncode == 0, done.stdout

    parity, repeat, scored = (
        read_receipt(extended / f"receipts/{name}.json").results
        for name in ("parity", "repeat", "evaluate")
    )
    assert parity["backends"]["softcap"] == repeat["backends"]["softcap"]
    assert parity["backends"]["softcap"] == {"torch": ["fp32", "bf16"]}
    config = json.loads((extended / "artifacts/train/adapter/adapter_config.json").read_text())
    assert config["target_modules"] == ["c_attn"]
    score = scored["scores"]["completion"]
    assert score["perplexity"] < score["base_perplexity"]


def test_the_new_gate_fails_a_kernel_that_is_slightly_off(extended, tmp_path):
    shutil.copytree(extended / "harness", tmp_path / "harness")
    gate = tmp_path / "harness/gates/kernels/softcap.py"
    gate.write_text(apply_diff(gate.read_text(), "-tanh(x / 30)\n+tanh(x / 30.03)"))
    done = run(tmp_path, "harness", "check", "--case", "parity/softcap/torch/fp32/length-64")
    assert done.returncode == 1, done.stdout
    assert "dx" in done.stdout
