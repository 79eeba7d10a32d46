"""A finished adapter stays valid on another runtime, and only while it is what it was."""

import shutil

import pytest
from attrs import evolve

from harness.errors import HarnessError
from harness.project.dvc_yaml import Project
from harness.receipts.codec import write_receipt
from harness.receipts.findings import Finding
from harness.receipts.frozen import judge_frozen
from harness.receipts.store import keep_receipt
from harness.recording.upstream import require_frozen_to_hold
from tests.toy.project import ADAPTER, WEIGHTS, Scratch, isolate

NEW_DRIVER = {"MKL_CBWR": "AVX2"}
DEPS_WITH_A_BASE = "".join(
    f"      - {dep}\n" for dep in ("artifacts/build", "artifacts/data", "base", "prompts")
)
ALL_BUT_TRAIN = ["probe", "data", "gate", "evaluate"]


@pytest.fixture(scope="module")
def moved_template(job_template, tmp_path_factory):
    """Kept, frozen, and run again with other threads, code and test rows, and a moved base."""
    folder = tmp_path_factory.mktemp("moved") / "work"
    shutil.copytree(job_template.root.parent, folder, symlinks=True)
    job = Scratch(folder / "job")
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        assert job.harness("keep").code == 0
        job.freeze("train")
        job.edit("params.yaml", "threads: 2", "threads: 1")
        job.edit("params.yaml", "base: base", "base: ../elsewhere")
        (job / "base").rename(job / "../elsewhere")
        job.edit("stages.py", "import json\n", "import json  # upgraded\n")
        job.edit("rows/test.csv", "19\n", "")
        ran, done = job.repro()
        assert (ran, done.code) == (ALL_BUT_TRAIN, 0), done.err
        job.commit("Evaluate on another machine")
    return job


@pytest.fixture
def moved(moved_template, isolated, tmp_path):
    shutil.copytree(moved_template.root.parent, tmp_path / "moved", symlinks=True)
    return Scratch(tmp_path / "moved/job")


def kept_gate(job):
    return job / f"receipts/kept/{job.receipt('train').inputs.upstream['gate']}.json"


def test_it_holds_and_says_what_has_moved_on(moved, job, tmp_path):
    assert moved.receipt("train").id == job.receipt("train").id
    result = moved.verify()
    assert (result.code, result.json["findings"]) == (0, [])
    assert {name for kind, name in result.found("remarks") if kind == "frozen"} == {
        *("runtime.threads", "model.base", "stages.py"),
        *("artifacts/build/proxy.txt", "artifacts/data/test.jsonl"),
    }
    assert "runtime.threads 2 → 1" in moved.harness("verify").out
    assert moved.clone(tmp_path / "clone").verify("--allow-missing").code == 0


def test_audit_shows_both_runtimes_and_both_gates_without_git(moved):
    shutil.rmtree(moved / ".git")
    result = moved.harness("audit", "receipts/evaluate.json", "--json")
    (trace,) = result.json["traces"]
    assert result.code == 0
    assert (trace["runtime"]["threads"], trace["training"]["runtime"]["threads"]) == (1, 2)
    assert trace["gate_ids"] == {"gate": moved.receipt("gate").id}
    assert trace["training"]["gates"]["gate"]["id"] == kept_gate(moved).stem
    for flags in ((), ("--markdown",)):
        shown = moved.harness("audit", "receipts/evaluate.json", *flags).out
        assert all(text in shown for text in ("threads 1", "threads 2", "trained under"))
        assert f"gate {kept_gate(moved).stem[:8]}: 1 pass" in shown


@pytest.mark.parametrize(
    ("file", "old", "new", "finding"),
    [
        ("params.yaml", "lr: 2", "lr: 3", ("param", "train.lr")),
        ("params.yaml", "lr: 2", "lr: 2\n  rank: 4", ("param", "train.rank")),
        ("dvc.yaml", "true\n    cmd: python", "true\n    cmd: X=1 python", ("command", "cmd")),
        ("../elsewhere/config.json", "{}", "{ }", ("artifact", "model.base")),
        (
            f"{ADAPTER}/adapter_config.json",
            "1",
            "2",
            ("artifact", f"{ADAPTER}/adapter_config.json"),
        ),
    ],
)
def test_what_made_the_adapter_may_not_change(moved, file, old, new, finding):
    moved.edit(file, old, new)
    result = moved.verify("--allow-missing", "--allow-stale")
    assert (result.code, result.found()) == (1, {finding})
    assert "dvc unfreeze train" in moved.harness("verify").out
    # DVC itself would pass over a new param, and take an edited output for the real one.
    with pytest.raises(HarnessError, match="dvc unfreeze train"):
        require_frozen_to_hold(Project(moved.root))


def test_the_probe_refuses_a_param_that_dvc_would_pass_over(moved):
    moved.edit("params.yaml", "lr: 2", "lr: 3")
    refused = moved.stage("probe")
    assert refused.code == 1
    assert "train.lr has changed" in refused.err
    assert "dvc unfreeze train" in refused.err


def test_a_default_that_is_written_out_is_no_change(moved):
    moved.edit("params.yaml", "lr: 2", "lr: 2\n  rank: 8")
    assert moved.verify().code == 0


def test_other_training_rows_stop_the_evaluation_even_where_they_are_absent(moved):
    moved.edit("rows/train.csv", "29\n", "")
    assert moved.stage("data").code == 0
    refused = moved.stage("evaluate")
    assert refused.code == 1
    assert "artifacts/data/train.jsonl is not the file" in refused.err
    assert "dvc unfreeze train" in refused.err
    shutil.rmtree(moved / "artifacts/data")
    assert ("conflict", "artifacts/data/train.jsonl") in moved.verify("--allow-missing").found()


def test_the_tiny_model_may_not_change_where_it_is_the_base(moved):
    artifacts = moved.receipt("train").inputs.artifacts
    del artifacts["model.base"]
    moved.reissue("train", inputs={"artifacts": artifacts})
    assert ("artifact", "artifacts/build/proxy.txt") in moved.verify().found()


def test_the_kept_gate_must_be_intact_and_keep_brings_it_back(moved):
    moved.edit(kept_gate(moved), '"pass"', '"fail"')
    assert ("unkept", "gate") in moved.verify().found()
    kept_gate(moved).unlink()
    assert (moved.verify().code, moved.verify().found()) == (1, {("unkept", "gate")})
    assert "run `harness keep`" in moved.harness("verify").out
    assert (moved.harness("keep").code, moved.verify().code) == (0, 0)


def test_the_kept_gate_must_have_passed(moved):
    failed = evolve(moved.receipt("gate"), verdict="fail")
    keep_receipt(Project(moved.root), failed)
    upstream = moved.receipt("train").inputs.upstream | {"gate": failed.id}
    moved.reissue("train", inputs={"upstream": upstream})
    assert ("kept-failed", "gate") in moved.verify().found()


def test_freezing_excuses_no_gate_and_no_score(job):
    for stage in ("gate", "evaluate"):
        job.freeze(stage)
    job.edit("params.yaml", "threads: 2", "threads: 1")
    assert {f["stage"] for f in job.verify().json["findings"]} == {"gate", "train", "evaluate"}


def test_freezing_without_keep_loses_nothing_and_says_what_to_do(job):
    job.freeze("train")
    before = job.receipt("gate").id
    refused = job.stage("gate", **NEW_DRIVER)
    assert (refused.code, job.receipt("gate").id) == (1, before)
    assert "run `harness keep`" in refused.err
    job.harness("keep")
    assert job.stage("gate", **NEW_DRIVER).code == 0


def test_replay_takes_the_frozen_adapter_as_recorded(moved):
    result = moved.harness("replay", "--json")
    assert (result.code, result.json["same"]) == (0, ["data", "gate", "evaluate"])
    assert ("left-frozen", "train") in result.found("remarks")


def test_the_probes_advice_holds_after_dvc_has_deleted_the_adapter(job):
    shutil.rmtree(job / ".git/refs/heads")  # as if nothing had been committed
    (job / ".git/refs/heads").mkdir()
    trained = job.receipt("train").id
    _, stopped = job.repro(TOY_STOP="train", **NEW_DRIVER)
    assert "environment.MKL_CBWR   not set → AVX2" in stopped.err
    assert "harness keep && dvc freeze train && dvc repro" in stopped.err
    assert not (job / WEIGHTS).exists()
    assert "put back" in job.harness("keep").out
    job.freeze("train")
    ran, done = job.repro(**NEW_DRIVER)
    assert (ran, done.code, "probe:" in done.err) == (["probe", "evaluate"], 0, False)
    assert (job.verify().code, job.receipt("train").id) == (0, trained)
    assert not list(job.root.glob(".harness/aside/*"))


def test_keep_never_puts_an_old_run_over_a_finished_one(job):
    job.edit("params.yaml", "threads: 2", "threads: 1")
    warned = job.stage("probe")
    assert (warned.code, "runtime.threads   2 → 1" in warned.err) == (0, True)
    newer = evolve(job.receipt("train"), results={})
    write_receipt(job / "receipts/train.json", newer)
    (job / WEIGHTS).unlink()
    assert (job.harness("keep").code, job.receipt("train").id) == (0, newer.id)


@pytest.mark.parametrize("besides", ["nothing new", "a param", "the rows", "no adapter here"])
def test_the_probe_is_silent_unless_the_runtime_alone_costs_an_adapter(job, besides):
    if besides == "a param":
        job.edit("params.yaml", "lr: 2", "lr: 3")
    elif besides == "the rows":
        job.edit("rows/train.csv", "29\n", "")
    elif besides == "no adapter here":
        shutil.rmtree(job / ADAPTER)
    done = job.stage("probe", **({} if besides == "nothing new" else NEW_DRIVER))
    assert (done.code, done.err) == (0, "")


def test_a_template_and_a_bases_code_may_not_move_on(job):
    files = ("base/modeling.py", "prompts/chat.jinja", "prompts/helper.py")
    for name in files:
        job.write(name, "as it was")
    job.edit("dvc.yaml", "      - artifacts/build\n      - artifacts/data\n", DEPS_WITH_A_BASE)
    assert job.stage("train").code == 0
    job.freeze("train")
    for name in files:
        job.write(name, "edited")
    result = job.verify("--allow-stale")
    assert {name for kind, name in result.found() if kind == "artifact"} == {*files[:2]}
    assert ("frozen", files[2]) in result.found("remarks")


@pytest.mark.parametrize(
    ("was", "now", "kind"), [("a", "b", "frozen"), (None, "b", "param"), ("a", None, "param")]
)
def test_the_column_of_chats_may_be_renamed_but_not_set_or_unset(job_template, was, now, kind):
    receipt, declared = job_template.receipt("train"), Project(job_template.root).stages["train"]
    receipt.inputs.params["data"]["messages"] = was
    change = Finding("param", "train", "data.messages", was, now)
    assert judge_frozen(receipt, declared, change).kind == kind
