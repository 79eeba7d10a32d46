"""Snapshots, and `harness replay --sample` on honest runs and on forged ones. Dropout is on."""

import json
import shutil
import subprocess
from functools import partial
from signal import SIGKILL

import pytest
from attrs import evolve
from ruamel.yaml import YAML
from safetensors.torch import load_file

from harness.identity.artifacts import identify
from harness.project.layout import ADAPTER, SNAPSHOTS
from harness.receipts.codec import read_receipt, write_receipt
from tests.pipeline import forgers
from tests.pipeline.conftest import forked_in
from tests.pipeline.driving import run, set_params

pytestmark = pytest.mark.xdist_group("own")
ALL = [[0, 5], [5, 10], [10, 12]]


def commit(project):
    for words in (["add", "-A"], ["commit", "-qm", "run", "--allow-empty"]):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.invalid"]
        subprocess.run(["git", *identity, *words], cwd=project, check=True)


def trained(project):
    return read_receipt(project / "receipts/train.json")


def snapshot(project, step):
    return project / SNAPSHOTS / f"step-{step:09}.safetensors"


@pytest.fixture(scope="module")
def with_snapshots(own_finished, tmp_path_factory):
    project = shutil.copytree(own_finished, tmp_path_factory.mktemp("snapshots") / "project")
    set_params(project, train={"snapshot_every": 5})
    done = run(project, "dvc", "repro")
    assert done.returncode == 0, done.stdout
    commit(project)
    return project


@pytest.fixture
def own(with_snapshots, tmp_path):
    return shutil.copytree(with_snapshots, tmp_path / "project")


def check(forked, *flags, **options):
    code, printed, log = forked.harness("replay", *(flags or ("--sample", 9)), "--json", **options)
    assert "Traceback" not in log
    return code, json.loads(printed)


def train_again(forked, first=None):
    shutil.rmtree(forked.project / SNAPSHOTS)
    codes, printed = forked.run(first=first)
    assert codes == [0], printed
    commit(forked.project)


def rewrite_receipt(project, change, stage="train"):
    """With a new id, as a forger would."""
    receipt = read_receipt(path := project / f"receipts/{stage}.json")
    change(receipt)
    write_receipt(path, evolve(receipt))
    commit(project)


def test_snapshots_change_no_bit_and_are_in_the_receipt(with_snapshots, own_finished):
    receipt, plain = trained(with_snapshots), trained(own_finished)
    assert receipt.results == plain.results
    index = json.loads((with_snapshots / SNAPSHOTS / "index.json").read_text())
    assert index["steps"] == [0, 5, 10, 12]
    for path in (snapshot(with_snapshots, step) for step in index["steps"]):
        assert receipt.outputs[f"{SNAPSHOTS}/{path.name}"] == identify(path)
    head = load_file(with_snapshots / ADAPTER / "heads.safetensors")["heads.backbone.bias"]
    assert index["tensors"][-1] == {"name": "heads.backbone.bias", "shape": [2]}
    assert load_file(snapshot(with_snapshots, 12))["weights"][-2:].equal(head)
    assert [name for name in plain.outputs if SNAPSHOTS in name] == [f"{SNAPSHOTS}/index.json"]


def test_a_stranger_checks_a_clone_with_none_of_its_code(own, own_finished, tmp_path):
    assert run(own, "dvc", "remote", "add", "-d", "store", str(tmp_path / "store")).returncode == 0
    assert run(own, "dvc", "push").returncode == 0
    set_params(own, model={"base": "/elsewhere"})
    for name in ("stages/train.py", "peft.py", "transformers.py"):
        (own / name).write_text("raise SystemExit('the code of the author ran')")
    commit(own)
    subprocess.run(["git", "clone", "-q", own, clone := tmp_path / "clone"], check=True)
    base = own_finished.parent / "base"

    done = run(clone, "harness", "replay", "--sample", "2", "--base", base)

    assert done.returncode == 0, done.stdout
    assert "replayed 2 of 3 intervals, picked by the seed" in done.stdout
    assert "in 2 or more of the 3 (67%) would have been caught with 100% confidence" in done.stdout
    assert "in a single interval with 66.6%" in done.stdout
    assert "same bits" not in done.stdout
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=clone)

    other = shutil.copytree(base, tmp_path / "other")
    (other / "config.json").write_text((base / "config.json").read_text() + " ")
    for flags, words in (((), "was not found"), (("--base", other), f"is not the one at {other}")):
        code, _, log = forked_in(clone, tmp_path).harness("replay", "--sample", 1, *flags)
        assert (code, f"{words}: name its folder with --base" in log) == (3, True)


def test_the_checker_draws_the_sample_or_names_it(forked):
    first, second = (check(forked, "--sample", 1)[1] for _ in range(2))
    assert first["seed"] != second["seed"]
    assert check(forked, "--sample", 1, "--seed", first["seed"]) == (0, first)
    assert first["detection"] == {"forged": 3, "share": 1, "confidence": 1, "single": 1 / 3}
    code, printed, _ = forked.harness("replay", "train", "--steps", "5:10")
    assert (code, printed.splitlines()[0]) == (0, "replayed 1 of 3 intervals: 5:10")
    assert "says nothing of the other intervals" in printed


@pytest.mark.parametrize(
    ("forger", "step", "parts"),
    [
        (partial(forgers.swap_a_batch, 7), 7, None),
        (partial(forgers.nudge, "weights", 6), 6, None),
        (partial(forgers.nudge, "exp_avg_sq", 10), 10, ["exp_avg_sq"]),
    ],
)
def test_a_forged_step_is_caught_and_located_where_it_is_sampled(forked, forger, step, parts):
    train_again(forked, forger)
    code, report = check(forked)
    [found] = report["findings"]
    assert (code, report["replayed"], report["remarks"]) == (1, ALL, [])
    assert (found["interval"], found["step"], found.get("parts")) == ([5, 10], step, parts)
    assert check(forked, "--steps", "10:12")[0] == 0


@pytest.mark.parametrize(
    ("forger", "kind", "words"),
    [
        (forgers.start_elsewhere, "start", "is not the start that train.seed 0 gives"),
        (
            forgers.save_other_weights,
            "kept-step",
            "12: it differs in heads.safetensors",
        ),
        (
            forgers.save_another_scale,
            "kept-step",
            "12: it differs in adapter_config.json",
        ),
        (
            forgers.save_swapped_labels,
            "kept-step",
            "12: it differs in harness.json",
        ),
        (
            forgers.add_a_template,
            "kept-step",
            "it differs in additional_chat_templates/",
        ),
    ],
)
def test_a_forged_start_or_adapter_is_caught_whatever_is_sampled(forked, forger, kind, words):
    train_again(forked, forger)
    code, printed, _ = forked.harness("replay", "--steps", "5:10")
    assert (code, printed.split()[0]) == (1, kind)
    assert words in printed
    assert "each gave" not in printed


def _under_a_second_name(receipt):
    receipt.inputs.artifacts["artifacts/./train/steps.csv"] = {"sha256": "0" * 64}


def _without_a_snapshot(receipt):
    del receipt.outputs[f"{SNAPSHOTS}/step-000000005.safetensors"]


@pytest.mark.parametrize(
    ("change", "exit_code", "words"),
    [
        (_without_a_snapshot, 1, "snapshots are not those that its params ask for"),
        (lambda r: r.outputs[f"{ADAPTER}/heads.safetensors"].update(weights="0"), 1, "claim"),
        (_under_a_second_name, 1, "names artifacts/./train/steps.csv twice"),
        (lambda r: r.inputs.artifacts.update(r.outputs), 1, "twice"),
        (lambda r: r.inputs.params.update({"x.yaml:": 1}), 3, "cannot train as train did"),
        (lambda r: r.results.update(validation={"kept_step": 12}), 1, "kept_link is not"),
        (lambda r: r.results.update(steps=10), 1, "has 10 steps, and its params ask for 12"),
        (lambda r: r.results.update(chain="0"), 1, "the receipt's 12 steps and last link"),
        (lambda r: r.results.update(validation={"kept_step": 5}), 1, "keeps step 5"),
        (lambda r: r.results.update(adapter="0" * 64), 1, "has 00000000 for adapter"),
        (lambda r: r.results.update(final_loss=0.01), 1, "has 0.01 for final_loss"),
        (lambda r: r.inputs.config["train"].update(lr=0.5), 1, "has 0.5 for train.lr"),
        (lambda r: r.inputs.params["train"].update(novel=1), 3, "train.novel"),
        (lambda r: r.inputs.params["model"].update(remote_code=True), 3, "the base's own code"),
        (lambda r: r.inputs.runtime["cpu"].update(model="Z80"), 3, "cpu.model Z80"),
        (lambda r: r.results.update(repeatable=False), 3, "resumed on another runtime"),
    ],
)
def test_a_receipt_that_does_not_hang_together_never_passes(own, forked, change, exit_code, words):
    rewrite_receipt(own, change)
    code, printed, log = forked.harness("replay", "--sample", 3)
    assert (code, words in printed + log) == (exit_code, True), printed + log


def test_a_mismatch_under_another_harness_says_so(own, forked):
    rewrite_receipt(own, lambda r: r.inputs.runtime["packages"]["harness"].update(sha256="0"))
    assert check(forked, "--steps", "10:12")[1]["remarks"] == []
    code, report = check(forked, "--steps", "10:12", first=partial(forgers.swap_a_batch, 11))
    assert (code, [remark["kind"] for remark in report["remarks"]]) == (1, ["other-harness"])


@pytest.mark.parametrize(
    ("forger", "exit_code"), [(None, 3), (partial(forgers.swap_a_batch, 12), 1)]
)
def test_a_withheld_snapshot_is_no_pass_and_hides_no_finding(own, forked, forger, exit_code):
    train_again(forked, forger)
    shutil.rmtree(own / ".dvc/cache")
    snapshot(own, 5).write_bytes(snapshot(own, 10).read_bytes())
    code, report = check(forked)
    assert (code, report["replayed"], report["detection"]) == (exit_code, [[10, 12]], None)
    assert "step-000000005" in report["findings"][0]["found"]


def test_a_killed_run_on_other_ranks_keeps_the_same_snapshots(own, with_snapshots, forked):
    shutil.rmtree(own / SNAPSHOTS)
    assert forked.run(kill=(0, 8))[0] == [-SIGKILL]
    [waiting] = own.glob(".harness/**/snapshots/step-000000005.safetensors")
    content = waiting.read_bytes()
    waiting.write_bytes(content[:-1])
    codes, printed = forked.run()
    assert (codes, f"{waiting} is missing or damaged" in printed) == ([2], True)
    waiting.write_bytes(content)
    set_params(own, train={"ranks": 2})
    assert "resuming after step 6," in forked.run(ranks=2)[1]
    assert trained(own).outputs == trained(with_snapshots).outputs


def test_an_early_stop_that_keeps_an_earlier_step_holds(own, forked):
    chosen = {"validate_every": 1, "select": "best", "patience": 2, "lr": 0.3, "memory_gib": 4}
    set_params(own, train=chosen | {"steps": 40, "snapshot_every": 100})
    train_again(forked)
    results = trained(own).training
    kept = results.validation.kept_step
    assert kept + 2 == results.steps < 40
    code, report = check(forked)
    assert (code, report["kept_step"]) == (0, kept)
    assert report["replayed"] == [[0, kept], [kept, kept + 2]]


def test_a_run_without_snapshots_and_an_older_pipeline_say_what_to_do(own_finished, tmp_path):
    project = shutil.copytree(own_finished, tmp_path / "project")
    commit(project)
    code, _, log = forked_in(project, tmp_path).harness("replay", "--sample", 1)
    assert (code, "set train.snapshot_every" in log) == (3, True)
    pipeline = YAML().load(project / "dvc.yaml")
    pipeline["stages"]["train"]["outs"].remove(SNAPSHOTS)
    YAML().dump(pipeline, project / "dvc.yaml")
    set_params(project, train={"snapshot_every": 5})
    assert f"lacks {SNAPSHOTS} in train" in run(project, "stages.probe").stdout
    assert run(project, "harness", "init", "--upgrade").returncode == 0
    assert run(project, "stages.probe").returncode == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--sample 0", "1 or more"),
        ("--sample 1 --steps 0:5", "either"),
        ("--seed 1", "give --sample"),
        ("--base .", "goes with"),
        ("nowhere --sample 1", "no committed receipt of nowhere"),
    ],
)
def test_bad_usage(forked, flags, words):
    code, _, log = forked.harness("replay", *flags.split())
    assert (code, words in log) == (2, True)
