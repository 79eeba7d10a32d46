"""Data files and a base that params name: checked by content, and recorded without their place."""

import os
import shutil

import pytest

from harness.errors import UsageError
from harness.probe.fingerprints import require_safe_from_dvc
from harness.project.dvc_yaml import Project
from harness.project.paths import portable
from harness.recording.upstream import require_upstream
from tests.toy.project import write_base

COMMIT = "c" * 40


def flip_a_byte(path, at=-1):
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_named_inputs_are_checked_from_any_folder_and_no_receipt_says_where(job):
    result = type(job)(job / "rows").verify()
    assert (result.code, result.json["findings"], result.json["remarks"]) == (0, [], [])
    inputs = job.receipt("data").inputs
    for values in (inputs.params["data"], inputs.config["data"]):
        assert (values["validation"], values["suffix"]) == ("<outside>/validation.csv", " /")


@pytest.mark.parametrize(
    ("file", "at", "role"),
    [
        ("rows/train.csv", -1, "data.train"),
        ("../validation.csv", 0, "data.validation"),
        ("base/model.safetensors", -1, "model.base"),
        ("base/model.safetensors", 8, "model.base"),
        ("base/tokenizer.json", 0, "model.base"),
    ],
)
def test_one_changed_byte_is_named(job, file, at, role):
    flip_a_byte(job / file, at)
    result = job.verify("--allow-missing", "--allow-stale")
    assert (result.code, result.found()) == (1, {("artifact", role)})
    assert f"{role} (" in job.harness("verify").out


def test_an_absent_input_cannot_tell_and_a_stage_refuses_a_changed_one(job):
    flip_a_byte(job / "base/model.safetensors")
    refused = job.stage("evaluate")
    assert refused.code == 1
    assert "upstream train does not hold: model.base is not" in refused.err
    (job / "base/model.safetensors").unlink()
    (job / "rows/test.csv").unlink()
    assert job.verify().found() == {("absent", "model.base"), ("absent", "data.test")}
    assert (job.verify().code, job.verify("--allow-missing").code) == (3, 0)


def test_a_stage_does_not_read_an_unchanged_base_again_and_verify_does(job, monkeypatch):
    monkeypatch.setattr("harness.identity.cache._SETTLE_NS", 0)
    require_upstream(Project(job.root), ["train"])
    monkeypatch.setattr("harness.identity.base.stored_tensors", lambda _: "read again")
    require_upstream(Project(job.root), ["train"])
    assert job.verify().found() == {("artifact", "model.base")}


def test_an_input_may_move_but_another_of_the_same_name_does_not_pass(job, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (job / "../validation.csv").rename(tmp_path / "validation.csv")
    before = job.receipt("data").id
    for old, new in (("../", f"{tmp_path}/"), (f"{tmp_path}/", "~/")):
        job.edit("params.yaml", old, new)
        assert job.verify().code == 0
    assert (job.stage("data").code, job.receipt("data").id) == (0, before)
    (tmp_path / "validation.csv").write_text("1\n")
    assert job.verify().found() == {("artifact", "data.validation")}


def test_an_older_receipt_with_the_path_as_written_still_holds_and_is_no_cause(job):
    params = job.receipt("train").inputs.params
    written = params | {"data": params["data"] | {"validation": "../validation.csv"}}
    job.reissue("train", inputs={"params": written})
    assert job.verify().found() == {("upstream", "train")}
    assert job.harness("diff", "--json").found() == {("harmless", "input_id")}


@pytest.mark.parametrize("text", [" /", "/", "/no_think", "~", "a/b", "../..\nrest", "1/2 ~/3"])
def test_ordinary_text_is_no_path(text):
    assert portable({"own": {"key": text}}, ["data.train"]) == {"own": {"key": text}}


def test_a_path_whose_content_is_not_on_record_stays_distinct_without_being_told():
    one, other = (portable({"own": [f"/home/{user}/x.csv"]}, ()) for user in ("ann", "bob"))
    assert one != other
    assert one["own"][0].startswith("<outside>/x.csv@")
    assert portable({"data": {"suffix": "/a/b"}}, ()) == {"data": {"suffix": "/a/b"}}


def test_a_path_in_a_stage_of_ones_own_is_not_told_and_may_not_change(toy):
    toy.edit("dvc.yaml", "params: [gate]", "params: [gate, data]")
    toy.edit("params.yaml", "gate:", "data: {train: /mnt/v1/rows.csv}\ngate:")
    toy.call("python", "code/gate.py", env=os.environ | {"DVC_STAGE": "gate"})
    assert "/mnt" not in (toy / "receipts/gate.json").read_text()
    assert ("param", "data.train") not in toy.verify().found()
    toy.edit("params.yaml", "v1", "v2")
    assert ("param", "data.train") in toy.verify().found()


def test_a_hub_base_is_checked_in_the_local_cache_and_never_fetched(job, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it used the network"))
    job.edit("params.yaml", "base: base", f"base: toy/base\n  revision: {COMMIT}")

    def about_the_base():
        return {kind for kind, name in job.verify().found() if name == "model.base"} - {"param"}

    assert about_the_base() == {"absent"}
    write_base(snapshot := tmp_path / f"hub/models--toy--base/snapshots/{COMMIT}")
    assert about_the_base() == set()
    flip_a_byte(snapshot / "model.safetensors")
    assert about_the_base() == {"artifact"}


@pytest.mark.slow
def test_replay_reads_them_in_the_live_tree_unless_they_are_no_longer_the_same(job):
    shutil.rmtree(job / "artifacts/data")
    assert job.harness("replay", "--json").json["same"] == ["data", "gate", "train", "evaluate"]
    flip_a_byte(job / "base/model.safetensors")
    result = job.harness("replay", "train")
    assert result.code == 3
    assert "model.base (base) is no longer as it was recorded" in result.out


@pytest.mark.slow
def test_replay_takes_a_changed_file_from_dvcs_cache(job):
    job.write("rows/train.csv", "0\n")  # the data stage's output has the same bytes
    assert job.harness("replay", "data").out == "same bits: data\n"
    assert (job / "rows/train.csv").read_text() == "0\n"


def test_the_probe_refuses_an_input_that_dvc_would_delete(job):
    job.write("artifacts/data/mine.csv", "1\n")
    job.edit("params.yaml", "rows/train.csv", "artifacts/data/mine.csv")
    refused = job.dvc("repro", check=False)
    assert "data.train: DVC deletes artifacts/data before it runs data" in refused.err
    assert (job / "artifacts/data/mine.csv").exists()
    (job / "link").symlink_to("artifacts/build")
    with pytest.raises(UsageError, match="before it runs gate"):
        require_safe_from_dvc(Project(job.root), "kernels.plan", job / "link/plan.json")


def test_an_input_may_be_made_by_an_earlier_stage_of_ones_own(job):
    def check():
        require_safe_from_dvc(Project(job.root), "data.train", job / "rows/train.csv")

    job.edit("dvc.yaml", "stages:\n", "stages:\n  fetch: {cmd: fetch, outs: [rows]}\n")
    check()
    job.edit("dvc.yaml", "[rows]", "[rows, receipts/fetch.json]")
    with pytest.raises(UsageError, match="among the deps of probe"):
        check()
    job.edit("dvc.yaml", "always_changed: true", "always_changed: true\n    deps: [rows/train.csv]")
    check()


def test_a_rarer_tokenizer_file_counts_unless_the_receipt_is_older_than_its_digest(job):
    job.write("base/additional_chat_templates/default.jinja", "{{ messages }}")
    assert job.verify().found() == {("artifact", "model.base")}
    for stage in job.verify().json["receipts"]:
        job.reissue(stage, dvc={})
    verified = job.verify()
    assert ("artifact", "model.base") not in verified.found()
    assert ("extras-unchecked", "model.base") in verified.found("remarks")
