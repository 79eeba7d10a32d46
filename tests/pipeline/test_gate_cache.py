"""A passed gate is remembered across projects, and only where it surely holds."""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from harness.config import Runtime
from harness.gates import cache
from harness.receipts.codec import decode, encode, read_receipt
from tests.pipeline.driving import cached, receipt_bytes, run, set_params

pytestmark = pytest.mark.xdist_group("own")
TABLE, HIT = "artifacts/repeat/figures.csv", "earlier on this machine"
# A race that strikes on one day and not on another: no input of the stage tells.
FLAKY = """\
import os, secrets, sys
if os.environ.get("STRIKES") and "loky" in " ".join(sys.orig_argv):
    import torch
    healthy = torch.nn.functional.scaled_dot_product_attention
    torch.nn.functional.scaled_dot_product_attention = (
        lambda q, *rest, **named: healthy(q * (1 + secrets.randbelow(999) / 999), *rest, **named)
    )
"""


def entries(folder):
    return sorted((folder / "gates").glob("*"))


@pytest.fixture(scope="module")
def first(own_finished, tmp_path_factory):
    """A project whose gates have passed, and the cache that they left."""
    project = shutil.copytree(own_finished, tmp_path_factory.mktemp("first") / "project")
    assert len(entries(own_finished.parent / "cache")) == 2
    return project, own_finished.parent / "cache"


@pytest.fixture
def folder(first, tmp_path, monkeypatch):
    copy = Path(shutil.copytree(first[1], tmp_path / "cache"))
    for name, value in cached(copy).items():
        monkeypatch.setenv(name, value)
    return copy


@pytest.fixture
def library(tmp_path):
    """An installed package that no receipt names."""
    (tmp_path / "site/library").mkdir(parents=True)
    return tmp_path / "site/library"


@pytest.fixture
def recall(first, folder, library, monkeypatch):
    """As the repeat stage of that project asks, in this process."""
    receipt = read_receipt(first[0] / "receipts/repeat.json")
    stage = SimpleNamespace(inputs=receipt.inputs, config=SimpleNamespace(runtime=Runtime()))
    stage.receipt, stage.runtime = receipt, lambda: receipt.inputs.runtime
    shutil.rmtree(folder / "gates")
    (library / "helper.py").write_text("FACTOR = 1")
    monkeypatch.setattr(cache, "_SEARCHED", [str(library.parent)])
    monkeypatch.chdir(first[0])
    cache.GateCache.open(stage, TABLE).remember()

    def ask(**other):
        passes = cache.GateCache.open(SimpleNamespace(**vars(stage) | other), TABLE)
        return passes and passes.recall()

    assert ask().results == receipt.results
    return ask


def test_another_project_with_other_rows_gets_the_same_bytes_and_is_told(first, folder, tmp_path):
    assert run(tmp_path, "harness", "init", "second").returncode == 0
    second = tmp_path / "second"
    shutil.copy(first[0] / "params.yaml", second)
    set_params(second, data={"train": "unicode", "test": "unicode"}, train={"lr": 0.5})
    set_params(second, data={"text": "name", "labels": ["category"]})
    done = run(second, "dvc", "repro", "repeat")
    assert (done.returncode, done.stdout.count(HIT), "gates: " in done.stdout) == (0, 2, False)
    for gate in ("parity", "repeat"):
        assert receipt_bytes(second)[f"{gate}.json"] == receipt_bytes(first[0])[f"{gate}.json"]
        table = f"artifacts/{gate}/figures.csv"
        assert (second / table).read_bytes() == (first[0] / table).read_bytes()


def test_a_replay_runs_the_gates_again(first, folder, tmp_path):
    project = Path(shutil.copytree(first[0], tmp_path / "project"))
    author = ["-c", "user.name=Toy", "-c", "user.email=toy@example.invalid"]
    for command in (["add", "-A"], [*author, "commit", "-qm", "Gate"]):
        subprocess.run(["git", *command], cwd=project, check=True)
    done = run(project, "harness", "replay", "repeat")
    assert (done.returncode, HIT in done.stdout, "gates: " in done.stdout) == (0, False, True)


@pytest.mark.parametrize(
    "command",
    [
        ("dvc", "repro", "-f", "-s", "repeat"),
        ("harness", "check", "--case", "repeat/attention/flash/fp32/past-boundary"),
    ],
)
def test_a_failure_evicts_what_had_passed(first, folder, tmp_path, command):
    project = Path(shutil.copytree(first[0], tmp_path / "project"))
    (tmp_path / "sitecustomize.py").write_text(FLAKY)
    flaky = {"PYTHONPATH": str(tmp_path), "STRIKES": "1", cache.SWITCH: "off"}
    done = run(project, *command, **flaky)
    assert (done.returncode != 0, "differing elements" in done.stdout) == (True, True)
    assert entries(folder) == []


def rewritten(change):
    def damage(content):
        entry = json.loads(content)
        return json.dumps(entry | change(entry)).encode()

    return damage


def failed(entry):
    receipt = decode(entry["receipt"].encode(), "")
    other = type(receipt)("repeat", "fail", receipt.inputs, receipt.outputs, receipt.results)
    return {"receipt": encode(other).decode()}


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-9],
    "no object": lambda content: b"[]",
    "no fields": lambda content: b"{}",
    "another type": rewritten(lambda entry: {"receipt": 1}),
    "a figure": rewritten(lambda entry: {"table": entry["table"].replace("True", "true", 1)}),
    "a count": rewritten(lambda e: {"receipt": e["receipt"].replace('"cases": ', '"cases": 1')}),
    "another machine's": rewritten(lambda entry: {"machine": "0" * 64}),
    "a failed run's": rewritten(failed),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_not_used(recall, folder, damage):
    (entry,) = entries(folder)
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert recall() is None


def test_an_entry_under_the_name_of_other_inputs_is_not_used(recall, folder, first):
    (entry,), parity = entries(folder), read_receipt(first[0] / "receipts/parity.json")
    entry.rename(entry.with_name(parity.input_id + entry.name[64:]))
    assert recall(inputs=parity.inputs) is None


def test_another_runtime_host_or_library_path_finds_nothing(recall, first):
    runtime = read_receipt(first[0] / "receipts/repeat.json").inputs.runtime
    assert recall(runtime=lambda: runtime | {"threads": 3}) is None
    with patch.object(platform, "node", lambda: "another"):
        assert recall() is None
    with patch.dict(os.environ, LD_PRELOAD="libother.so"):
        assert recall() is None
    assert recall()


@pytest.mark.parametrize("file", ["helper.py", "../sitecustomize.py", "../patch.pth", "libx.so.12"])
def test_new_or_patched_code_that_no_receipt_covers_finds_nothing(recall, library, file):
    (library / "notes.txt").write_text("no code")
    assert recall()
    (library / file).write_text("FACTOR = 20")
    assert recall() is None


def test_two_cards_of_one_model_are_two_machines(first):
    inputs = read_receipt(first[0] / "receipts/repeat.json").inputs
    stage = SimpleNamespace(inputs=inputs, config=SimpleNamespace(runtime=Runtime(device="cuda")))

    def machine(uuid):
        card = SimpleNamespace(uuid=uuid)
        with patch.object(torch.cuda, "get_device_properties", lambda: card):
            return cache._identify_machine(stage)

    assert machine("a") == machine("a") != machine("b")


@pytest.mark.parametrize("variable", [{cache.SWITCH: "off"}, {"CI": "true"}])
def test_the_switch_and_ci_turn_it_off(recall, variable):
    with patch.dict(os.environ, variable):
        assert recall() is None


def test_a_switch_that_is_neither_on_nor_off_is_refused_and_loses_nothing(first):
    before = receipt_bytes(first[0])
    done = run(first[0], "stages.parity", DVC_STAGE="parity", **{cache.SWITCH: "no"})
    assert (done.returncode, "must be on or off" in done.stdout) == (2, True)
    assert receipt_bytes(first[0]) == before
