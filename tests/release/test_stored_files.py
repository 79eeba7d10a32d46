"""Each kind of file that the release wrote is opened whole, with the release's digests."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import harness
from harness.errors import UsageError
from harness.kernels.launch import plan
from harness.receipts.codec import encode, read_receipt
from harness.training.checkpoints import Checkpoints
from tests.evaluation.bench import torch_settings_kept
from tests.release.surface import ADAPTER, STAGES, STORED

PROJECT = STORED / "project"
LEFT_OUT = {"artifacts/build", "artifacts/parity", "artifacts/repeat"}


def results(stage):
    return json.loads((PROJECT / f"receipts/{stage}.json").read_text())["predicate"]["results"]


def predictions(path):
    return [json.loads(line)["predicted"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("path", sorted(STORED.glob("*/receipts/*.json")), ids=lambda p: p.stem)
def test_a_receipt_is_read_without_losing_a_byte(path):
    assert encode(read_receipt(path)) == path.read_bytes()


def test_the_pipeline_verifies_but_for_what_is_not_stored(released):
    verified = released.verify("--allow-missing")
    assert (verified.code, set(verified.json["receipts"])) == (0, set(STAGES) - {"probe"})
    assert {"/".join(name.split("/")[:2]) for _, name in verified.found()} == LEFT_OUT
    released.edit("rows.csv", "digit", "letter")
    assert released.verify("--allow-missing").code == 1


def test_the_score_leads_to_the_adapter_its_gates_and_its_base(released):
    [trace] = released.harness("audit", "receipts/evaluate.json", "--json").json["traces"]
    assert (trace["adapter"], trace["gated"]) == (results("train")["adapter"], True)
    assert trace["base"] == results("evaluate")["base"]
    assert trace["scores"]["ending"]["accuracy"] == pytest.approx(17 / 21)


def test_the_adapter_and_its_base_have_their_digests(released):
    trained = results("train")
    assert released.harness("id", ADAPTER, "--json").json["adapter"] == trained["adapter"]
    assert released.harness("id", "base", "--json").json["weights"] == trained["base"]["weights"]


def test_the_adapter_is_installed_whole():
    model = AutoModelForCausalLM.from_pretrained(PROJECT / "base", dtype=torch.bfloat16)
    installed = harness.install_adapter(model, PROJECT / ADAPTER)
    assert installed.digest == results("train")["adapter"]
    assert 2 * len(installed.layers) == len(
        load_file(PROJECT / ADAPTER / "adapter_model.safetensors")
    )
    assert installed.heads is not None


@pytest.mark.slow
def test_the_adapter_predicts_what_it_did(released):
    places = ["--base=base", f"--adapter={ADAPTER}", "--data=artifacts/data/test.jsonl"]
    with torch_settings_kept():
        scored = released.harness("evaluate", *places, "--threads=1", "--json").json
    assert scored["origin"]["receipt"] == released.receipt("train").id
    assert scored["base"] == results("evaluate")["base"]
    assert predictions(released / "artifacts/score/predictions.jsonl") == predictions(
        PROJECT / "artifacts/evaluate/predictions.jsonl"
    )


def test_the_checkpoint_is_read_whole(tmp_path):
    volume = shutil.copytree(STORED / "checkpoints", tmp_path / "volume")
    [folder] = volume.iterdir()
    stored = load_file(folder / "step-000000004.safetensors")
    record = json.loads(stored.pop("record").numpy().tobytes())
    del stored["blake3"]

    found = Checkpoints(volume, json.loads((folder / "inputs.json").read_text())).open()

    assert found.history == record["history"]
    assert found.state.tensors.keys() == stored.keys()
    assert all(torch.equal(found.state.tensors[name], stored[name]) for name in stored)
    rows = (PROJECT / "artifacts/train/steps.csv").read_text().splitlines()[1:5]
    assert all(step.link in row for step, row in zip(found.state.steps, rows, strict=True))


def test_the_kernel_plan_is_read_on_its_gpu_and_refused_on_another(monkeypatch):
    path = STORED / "kernel-plan.json"
    stored = json.loads(path.read_text())
    monkeypatch.setattr(plan, "describe_target", lambda: stored["for"])
    assert plan.read_plan(path, "cuda") == stored["configs"]
    monkeypatch.setattr(plan, "describe_target", lambda: stored["for"] | {"gpu": "another"})
    with pytest.raises(UsageError, match="made for the gpu NVIDIA H200"):
        plan.read_plan(path, "cuda")
