"""Two real ranks, under torchrun and gloo, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import install_adapter
from harness.errors import UsageError
from tests.adapters.two_ranks import MODELS
from tests.adapters.zoo import adapt, base
from tests.evaluation.bench import evaluate, lay_out, predictions, results

BOUND = 1e-2
"""Relative L2 distance between the logits of two ranks and of one."""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = tmp_path_factory.mktemp("ranks")
    arguments = lay_out(place, "llama-classifier", task_type="SEQ_CLS")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "HARNESS_CACHE": str(tmp_path_factory.getbasetemp() / "harness_cache"),
    }
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = ["--local-addr=127.0.0.1", "-m", "tests.adapters.two_ranks", str(place)]
    command = [*launch, *script, *arguments, "--name=two"]
    done = subprocess.run(command, cwd=place, env=environment, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    assert done.stdout.count(b"receipts/two.json") == 1
    return place


@pytest.fixture(scope="module")
def ranks(place):
    return [json.loads((place / rank / "found.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", MODELS)
def test_each_rank_holds_half_and_agrees_with_one_rank(ranks, name):
    first, second = (found[name] for found in ranks)
    assert first["distance"] == second["distance"] < BOUND < first["to_base"] / 10
    assert first["share"] + second["share"] == pytest.approx(1)
    assert first["share"] == pytest.approx(0.5, abs=0.01)
    assert len(set(first["base"])) == 1
    assert first["identities"] == second["identities"]
    assert len(set(first["identities"])) == 2


def test_partial_sums_are_reduced_before_the_one_rounding(ranks):
    found = ranks[0]["row_layer"]
    assert found["rounded_right"] > 0.999
    assert found["factors"] == [[4, 128], [64, 4]]


def test_groups_and_columns(ranks):
    found = ranks[1]["drafter"]
    assert found["distance"] < BOUND
    assert (found["grouped"], found["column"]) == ([1, 4, 32], [64, 4])


def test_a_fault_on_one_rank_stops_both(ranks):
    for found in ranks:
        assert "no score is issued" in found["row_layer"]["changed"]
        assert "3 does not divide among 2 ranks" in found["row_layer"]["uneven"]
        assert "do not have the same adapter" in found["other_adapters"]


def test_the_command_records_the_layout_and_predicts_as_one_rank_does(place, monkeypatch, isolated):
    monkeypatch.chdir(place)
    evaluate("--base=base", "--adapter=adapter", "--data=rows.csv", "--name=one")

    layout = results("two")["install"]["layout"]
    assert layout["ranks"] == 2
    assert layout["split"]["model.layers.*.self_attn.q_proj"] == "column"
    assert layout["split"]["model.layers.*.mlp.down_proj"] == "row"
    assert predictions("two") == predictions("one")
    assert results("two")["identities"] != results("one")["identities"]


def test_sharding_needs_a_process_group(tmp_path):
    adapt(base("llama"), tmp_path)
    with pytest.raises(UsageError, match="torchrun"):
        install_adapter(base("llama"), tmp_path, shard="auto")
