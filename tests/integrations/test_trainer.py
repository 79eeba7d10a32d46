"""examples/trainer, run as docs/how-to/record-your-own-script.md says."""

import contextlib
import re
import runpy
import shlex
import shutil
from pathlib import Path
from unittest.mock import ANY

from tests.toy.project import Scratch

CHECKOUT = Path(__file__).parents[2]


def documented_arguments():
    page = (CHECKOUT / "docs/how-to/record-your-own-script.md").read_text().replace("\\\n", " ")
    return shlex.split(re.search(r"^harness (run --name trainer .*)$", page, re.MULTILINE)[1])


def test_a_trainer_script_repeats_in_tensors_and_metrics_though_not_in_logs(
    isolated, tmp_path, monkeypatch
):
    project = Scratch(shutil.copytree(CHECKOUT / "examples/trainer", tmp_path / "trainer"))
    with contextlib.chdir(project.root):
        runpy.run_path("prepare.py", run_name="__main__")
    project.git("init", "-q")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def wrapped(hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)  # it orders PEFT's target_modules
        assert project.harness(*documented_arguments()).code == 0
        return project.receipt("trainer")

    first = wrapped("1")
    project.commit()
    second = wrapped("2")
    for name in ("out/adapter_config.json", "out/all_results.json"):
        assert first.outputs[name]["sha256"] != second.outputs[name]["sha256"]
    assert project.harness("diff").code == 0
    assert project.harness("verify").code == 0
    metrics = second.results["metrics"]
    project.reissue("trainer", results={"metrics": metrics | {"eval_loss": 1.0}})
    assert "SAME INPUTS, OTHER OUTPUTS" in project.harness("diff").out

    shutil.copy(project / "pipeline.yaml", project / "dvc.yaml")
    project.dvc("init", "-q")
    project.dvc("repro")
    staged = project.receipt("finetune")
    assert staged.results["metrics"].items() < metrics.items()
    assert staged.results["metrics"]["eval_accuracy"] > 0.9
    weights = "adapter_model.safetensors"
    # Trainer also saves the tokenizer beside its adapter.
    assert (
        staged.outputs[f"adapter/{weights}"] | {"tokenizer": ANY} == first.outputs[f"out/{weights}"]
    )
