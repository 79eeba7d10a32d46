"""One family for each kind of kernel, from a checkpoint in its published layout to its audit."""

import json

import pytest

from harness.receipts.codec import read_receipt
from harness.receipts.results import NONE_ALONE
from tests.models.checkpoints import edit_config
from tests.models.published import write_config, write_published
from tests.pipeline.driving import run, set_params

KERNELS = {
    "kimi-linear-48b-a3b": {"kda", "conv", "attention", "routing", "experts"},
    "falcon-h1-3b": {"ssd", "conv", "gated_norm", "attention"},
    "lfm2-1.2b": {"gated_conv", "attention"},
    "gemma-2-2b": {"capped_attention"},
}


def make_project(folder, base, **model):
    assert run(folder, "harness", "init", "project").returncode == 0
    project = folder / "project"
    # Longer than the window.
    rows = (f"{'xy' * (4 + number % 5)}{number},{number % 2}" for number in range(40))
    (project / "rows.csv").write_text("\n".join(["text,odd", *rows]))
    set_params(
        project,
        runtime={"threads": 1},
        kernels={"check": [], "backends": ["torch"]},
        model={"base": str(base)} | model,
        data={"train": "rows.csv", "validation": None, "test": 0.2}
        | {"text": "text", "labels": ["odd"]},
        train={"steps": 4, "batch": 4},
    )
    return project


def results(project, *stages):
    return [read_receipt(project / f"receipts/{stage}.json").results for stage in stages]


@pytest.mark.parametrize("preset", KERNELS)
def test_it_is_gated_trained_and_scored_on_its_own_kernels(tmp_path, preset):
    write_published(tmp_path / "base", preset)
    project = make_project(tmp_path, tmp_path / "base")
    done = run(project, "dvc", "repro")
    assert done.returncode == 0, done.stdout

    parity, repeat, train, scored = results(project, "parity", "repeat", "train", "evaluate")
    assert train["backends"].keys() == KERNELS[preset]
    for receipt in (parity, repeat, scored):
        assert receipt["backends"].keys() == KERNELS[preset] | {"delta"}
    assert NONE_ALONE not in parity["unchecked"]


def test_another_model_is_refused_until_generic_is_chosen_and_the_receipts_then_say_so(tmp_path):
    base = tmp_path / "base"
    layers = {"layer_types": ["conv", "full_attention"], "num_dense_layers": 2}
    write_published(base, "lfm2-1.2b", block_auto_adjust_ff_dim=False)
    edit_config(base, model_type="lfm2_moe", architectures=["Lfm2MoeForCausalLM"], **layers)
    project = make_project(tmp_path, base)
    refused = run(project, "dvc", "repro")
    assert refused.returncode != 0
    assert "set model.family: generic" in refused.stdout

    set_params(project, model={"family": "generic"})
    done = run(project, "dvc", "repro")
    assert done.returncode == 0, done.stdout
    parity, train, scored = results(project, "parity", "train", "evaluate")
    assert NONE_ALONE in parity["unchecked"]
    assert (train["family"], scored["family"], train["backends"]) == ("generic", "generic", {})
    assert NONE_ALONE in " ".join(
        run(project, "harness", "audit", "receipts/evaluate.json").stdout.split()
    )
    (project / "policy.yaml").write_text("{allow_unsigned: true, gates: [parity]}")
    judged = run(project, "harness", "verify", "--policy", "policy.yaml")
    assert (judged.returncode, "a rule about kernel gates" in judged.stdout) == (1, True)
    # The adapter remembers the choice.
    assert run(project, "harness", "predict", "--text", "xy1").returncode == 0


def test_check_needs_only_a_config_and_says_what_is_bound_gated_or_refused(tmp_path):
    write_config(tmp_path / "base", "nemotron-3-nano-30b-a3b", small=False)
    flags = ("--model", "base", "--backend", "torch", "--kernel", "routing", "--json")
    done = run(tmp_path, "harness", "check", *flags)
    assert done.returncode == 0, done.stdout
    coverage = json.loads(done.stdout[done.stdout.index("{") :])["coverage"]
    statuses = {part["name"]: part["status"] for part in coverage["parts"]}
    assert coverage["family"] == "nemotron_h"
    assert (statuses["routing"], statuses["ssd"]) == ("bound, gated", "bound, not gated")
    assert (statuses["the whole model"], statuses["LoRA on out_proj"]) == ("not gated", "refused")

    one_case = run(
        tmp_path, "harness", "check", "--model", "base", "--case", "parity/routing/*/ties"
    )
    assert "bound, partly gated" in one_case.stdout

    edit_config(tmp_path / "base", model_type="bamba")
    refused = run(tmp_path, "harness", "check", *flags)
    assert (refused.returncode, "--family generic" in refused.stdout) == (2, True)
