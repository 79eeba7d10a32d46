"""A project whose base is held in NF4, from its gates to its export."""

import json
import shutil
from pathlib import Path
from signal import SIGKILL

import pytest
import torch

from harness.receipts.codec import read_receipt
from harness.training import loop
from tests.models.checkpoints import write_checkpoint
from tests.pipeline.conftest import forked_in
from tests.pipeline.driving import run, set_params

ON_NF4 = "the adapter ran on the base in NF4, as in training"
ON_BF16 = "on the base in BF16, and not the one in NF4 that trained it"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    place = tmp_path_factory.mktemp("qlora")
    write_checkpoint(place / "base", "qwen")
    assert run(place, "harness", "init", "project").returncode == 0
    project = place / "project"
    rows = ({"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(40))
    (project / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    set_params(
        project,
        runtime={"threads": 1},
        kernels={"check": [], "backends": ["torch"]},
        model={"base": str(place / "base"), "quantize": "nf4"},
        data={"task": "generate", "train": "rows.jsonl", "test": 0.1, "max_tokens": 16},
        # An epoch's last step has fewer micro-batches than there are ranks.
        train={"steps": None, "epochs": 2, "batch": 8, "micro_batch": 2, "checkpoint_every": 2}
        | {"validate_every": 3, "dropout": 0.1},
        evaluate={"max_new_tokens": 3},
    )
    done = run(project, "dvc", "repro")
    assert (done.returncode, ON_NF4 in done.stdout) == (0, True), done.stdout
    assert "probe: a training step needs up to about" in done.stdout
    return project


@pytest.fixture
def project(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "project"))


@pytest.fixture
def forked(project, tmp_path):
    return forked_in(project, tmp_path)


def receipt(project, stage):
    return read_receipt(project / f"receipts/{stage}.json")


def test_the_receipts_name_the_quantised_base_and_its_gates(finished, forked):
    trained, scored = receipt(finished, "train").training, receipt(finished, "evaluate").scoring
    assert {"nf4", "weights"} <= scored.base.keys()
    assert scored.base.items() <= trained.base.items()
    gates = receipt(finished, "parity").gating.statuses
    assert gates["nf4/bitsandbytes/bf16"] == gates["quantized/torch/fp32"] == "pass"
    assert "bitsandbytes" in receipt(finished, "train").inputs.runtime["packages"]
    assert ON_NF4 in forked.harness("audit", "receipts/evaluate.json")[1]
    assert forked.harness("predict", "--text", "1+1=")[0] == 0
    assert receipt(forked.project, "predict-text").results["base"] == scored.base


def test_killed_sharded_and_resumed_on_other_ranks_it_has_the_same_bytes(finished, project, forked):
    assert forked.run(kill=(0, 4))[0] == [-SIGKILL]
    set_params(project, train={"shard_base": True, "ranks": 3, "memory_gib": 1})
    codes, printed = forked.run(ranks=3)
    assert (codes, "resuming after step 2," in printed) == ([0] * 3, True), printed
    assert receipt(project, "train").outputs == receipt(finished, "train").outputs
    assert receipt(project, "train").results == receipt(finished, "train").results

    assert forked.run("evaluate", ranks=3)[0] == [0] * 3
    found, expected = (receipt(one, "evaluate") for one in (project, finished))
    assert found.scoring.base == expected.scoring.base
    for name in ("predictions.jsonl", "reference.json"):
        path = f"artifacts/evaluate/{name}"
        assert found.outputs[path] == expected.outputs[path]


def test_an_export_needs_the_score_on_bf16_which_is_another_score(finished, project, forked):
    export = ("export", "--format", "merged", "-o", "../merged")
    code, _, said = forked.harness(*export)
    assert (code, "set evaluate.base_format: bf16" in said) == (2, True), said

    set_params(project, evaluate={"base_format": "bf16"})
    assert ON_BF16 in forked.run("evaluate")[1]
    whole, quantized = (receipt(one, "evaluate").scoring for one in (project, finished))
    assert quantized.base.keys() - whole.base.keys() == {"nf4"}
    assert whole.base["weights"] == quantized.base["weights"]
    assert whole.logits != quantized.logits
    assert whole.scores["completion"].identity != quantized.scores["completion"].identity
    assert ON_BF16 in forked.harness("audit", "receipts/evaluate.json")[1]
    code, printed, said = forked.harness(*export)
    assert (code, ON_BF16 in printed) == (0, True), said


def _run_out_at_step_five():
    rate = loop.learning_rate

    def rate_or_no_memory(number, rates):
        return torch.empty(1 << 50) if number == 5 else rate(number, rates)

    loop.learning_rate = rate_or_no_memory


def test_running_out_of_memory_gives_one_message_and_keeps_the_checkpoints(finished, forked):
    codes, printed = forked.run(first=_run_out_at_step_five)
    assert (codes, "Traceback" in printed) == ([2], False)
    assert "train: out of memory." in printed
    assert "train.gradient_checkpointing: true" in printed
    assert "resuming after step 4," in forked.run()[1]
    assert receipt(forked.project, "train").id == receipt(finished, "train").id
