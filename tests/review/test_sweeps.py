"""Experiments, as real DVC runs them, and the seeds among them."""

import json

import pytest
from attrs import evolve

from harness.project.dvc_yaml import Project
from harness.receipts.codec import decode
from harness.receipts.store import keep_receipt


def tree(job):
    files = (path for name in ("receipts", "artifacts") for path in (job / name).rglob("*"))
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files if path.is_file()}


def receipt_of(job, experiment, stage):
    ref = job.git("for-each-ref", "--format=%(refname)", f"refs/exps/*/*/{experiment}")
    return decode(job.git("show", f"{ref}:receipts/{stage}.json").encode(), stage)


def test_a_sweep_reuses_the_gates_leaves_the_tree_alone_and_is_grouped_by_seed(job):
    before = tree(job)
    done = job.dvc("exp", "run", "--temp", "-n", "temp", "-S", "train.seed=1")
    assert "Stage 'gate' didn't change" in done.out
    job.dvc("exp", "run", "--queue", "-n", "queued", "-S", "train.seed=2")
    done = job.dvc("exp", "run", "--run-all")
    assert "Stage 'gate' didn't change" in done.out
    assert (tree(job), job.git("status", "--short")) == (before, "")

    (group,) = job.harness("audit", "--json").json["groups"]
    assert group["seeds"] == {"train.seed": [0, 1, 2]}
    spread = {"mean": 0.95, "stdev": 0.05, "min": 0.9, "max": 1.0}
    assert group["figures"]["size.accuracy"] == pytest.approx(spread)
    assert group["figures"]["validation.size.accuracy"]["mean"] == pytest.approx(0.9)
    assert "95.0%   5.0%       90.0% to 100.0%" in job.harness("audit").out
    assert "| 95.0% | 5.0% | 90.0% to 100.0% |" in job.harness("audit", "--markdown").out

    job.dvc("exp", "run", "-n", "here", "-S", "train.seed=2")
    assert job.verify().json["findings"] == []
    assert job.receipt("evaluate").id == receipt_of(job, "queued", "evaluate").id


def test_an_experiment_says_when_git_has_not_brought_the_gates_along(job):
    copy = job.clone(job / ".dvc/tmp/exps/standalone/copy")
    assert copy.stage("probe", DVC_EXP_NAME="trial").err == ""
    (copy / "receipts/gate.json").unlink()
    told = copy.stage("probe", DVC_EXP_NAME="trial")
    assert (told.code, "git does not track receipts/gate.json" in told.err) == (0, True)


def another_run(job, seed, *, gate_seed=0, rows=None, **train):
    """The chain of a rerun, as `harness keep` would have left it."""

    def rerun(stage, upstream, values, **inputs):
        old = job.receipt(stage)
        section = {stage: old.inputs.config.get(stage, {}) | values} if values else {}
        settings = {key: getattr(old.inputs, key) | section for key in ("params", "config")}
        settings["params"] = old.inputs.params
        new = evolve(old.inputs, upstream=old.inputs.upstream | upstream, **settings | inputs)
        keep_receipt(Project(job.root), receipt := evolve(old, inputs=new))
        return {stage: receipt.id}

    cited = rerun("gate", {}, {"seed": gate_seed})
    if rows:
        artifacts = job.receipt("data").inputs.artifacts
        other = {"data.train": {"sha256": rows * 64, "outside": True}}
        cited |= rerun("data", {}, {}, artifacts=artifacts | other)
    rerun("evaluate", cited | rerun("train", cited, {"seed": seed} | train), {})


def groups(job):
    found = job.harness("audit", "--json").json["groups"]
    return sorted(json.dumps([group["params"], group["seeds"]]) for group in found)


def test_only_the_seed_may_differ_and_each_seed_counts_once(job):
    another_run(job, 0, gate_seed=5)
    another_run(job, 1, lr=3)
    another_run(job, 2, rows="0")
    assert groups(job) == []
    another_run(job, 3, gate_seed=5)
    another_run(job, 4, lr=3)
    assert groups(job) == [
        '[{"train.lr": 2.0}, {"train.seed": [0, 3]}]',
        '[{"train.lr": 3}, {"train.seed": [1, 4]}]',
    ]


@pytest.mark.parametrize("pretrained", [True, False])
def test_the_seed_of_a_proxy_model_makes_no_other_run(job, pretrained):
    train, score = job.receipt("train"), job.receipt("evaluate")
    given = {k: v for k, v in train.inputs.artifacts.items() if pretrained or k != "model.base"}
    for seed in (1, 2):
        config = train.inputs.config | {"model": train.inputs.config["model"] | {"seed": seed}}
        again = evolve(train, inputs=evolve(train.inputs, config=config, artifacts=given))
        cited = score.inputs.upstream | {"train": again.id}
        for receipt in (again, evolve(score, inputs=evolve(score.inputs, upstream=cited))):
            keep_receipt(Project(job.root), receipt)
    assert groups(job) == ([] if pretrained else ['[{}, {"model.seed": [1, 2]}]'])


def test_a_programs_seed_flag_groups_its_metrics(bare):
    bare.write("score.sh", 'echo "{\\"loss\\": $2}" > out.json')
    for seed, more in ((1, ()), (3, ()), (8, ("--other",))):
        command = ("sh", "score.sh", "--seed", seed, *more)
        assert bare.harness("run", "--metrics", "out.json", "--", *command).code == 0
        bare.harness("keep")
    (group,) = bare.harness("audit", "--json").json["groups"]
    assert (group["seeds"], group["figures"]["loss"]["mean"]) == ({"run --seed": [1, 3]}, 2)
