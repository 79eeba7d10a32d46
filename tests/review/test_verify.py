import json
import os
import shutil

import pytest

from tests.toy.project import ADAPTER, PREDICTIONS, WEIGHTS

LENIENT = ("--allow-missing", "--allow-stale")


def verify(project, *flags):
    return project.harness("verify", "--json", *flags)


def test_a_fresh_run_holds_from_any_folder(toy):
    assert verify(toy).json["findings"] == []
    assert type(toy)(toy / "code/lib").harness("verify").code == 0


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (WEIGHTS, "artifact"),
        (PREDICTIONS, "artifact"),
        ("raw.csv", "artifact"),
        ("code/lib/kernel.py", "stale"),
    ],
)
def test_one_changed_byte_is_named_though_size_mtime_and_inode_stay(toy, name, kind):
    stat = (toy / name).stat()
    with (toy / name).open("r+b") as stream:
        stream.seek(-1, os.SEEK_END)
        stream.write(b"#")
    os.utime(toy / name, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert verify(toy).found() == {(kind, name)}
    shown = toy.harness("verify")
    assert shown.code == 1
    assert name in shown.out


@pytest.mark.parametrize(
    ("file", "old", "new", "finding"),
    [
        ("params.yaml", "lr: 2", "lr: 3", ("param", "train.lr")),
        ("params.yaml", "shuffle: 1", "shuffle: true", ("param", "train.shuffle")),
        ("params.yaml", "shuffle: 1", "shuffle: 1\n  new: null", ("param", "train.new")),
        ("receipts/gate.json", '"error": 0', '"error": 1', ("altered", "receipts/gate.json")),
        ("dvc.yaml", "python code/gate.py", "X=1 python code/gate.py", ("command", "cmd")),
        (
            "dvc.yaml",
            "deps: [code/gate.py,",
            "deps: [raw.csv, code/gate.py,",
            ("artifact", "raw.csv"),
        ),
        (
            "dvc.yaml",
            "deps: [code/gate.py,",
            "deps: [no.csv, code/gate.py,",
            ("unrecorded", "no.csv"),
        ),
        (
            "dvc.yaml",
            "deps: [code/gate.py,",
            "deps: [receipts/data.json, code/gate.py,",
            ("upstream", "data"),
        ),
        ("dvc.yaml", "gate.json: {cache: false,", "gate.json: {", ("cached", "receipts/gate.json")),
    ],
)
def test_an_edit_is_named_whatever_the_flags(toy, file, old, new, finding):
    toy.edit(file, old, new)
    assert (verify(toy, *LENIENT).code, verify(toy).found()) == (1, {finding})
    assert finding[1] in toy.harness("verify").out


def test_a_key_that_is_added_as_null_is_not_said_to_go_from_null_to_null(toy):
    toy.edit("params.yaml", "shuffle: 1", "shuffle: 1\n  new: null")
    assert "train.new is null on one side, and not written" in toy.harness("verify").out


def test_an_edited_receipt_is_pointed_at(toy):
    toy.edit("receipts/evaluate.json", '"accuracy": 0.9', '"accuracy": 0.99')
    assert "at predicate.results.scores.size.accuracy" in toy.harness("verify").out


def test_every_finding_is_listed_and_unreadable_input_outranks(toy):
    toy.write("receipts/gate.json", "{")
    toy.write(f"{ADAPTER}/stray.bin", "")
    (toy / "artifacts/data/test.txt").unlink()
    result = verify(toy)
    assert result.code == 2
    assert result.found() == {
        ("unreadable", "receipts/gate.json"),
        ("artifact", f"{ADAPTER}/stray.bin"),
        ("absent", "artifacts/data/test.txt"),
    }


def test_a_receipt_saved_again_verifies_even_without_the_artifacts(toy):
    for path in toy.root.glob("receipts/*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=4).replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    assert verify(toy).code == 0
    shutil.rmtree(toy / ADAPTER)
    assert verify(toy, "--allow-missing").code == 0


def test_absent_artifacts_cannot_tell_and_may_be_allowed(toy, tmp_path):
    clone = toy.clone(tmp_path / "clone")
    assert (verify(clone).code, verify(clone).json["status"]) == (3, "unknown")
    allowed = verify(clone, "--allow-missing")
    assert allowed.code == 0
    assert ("absent", WEIGHTS) in allowed.found()


def test_receipts_that_disagree_about_an_absent_file_do_not_hold(toy):
    name = "artifacts/data/test.txt"
    artifacts = toy.receipt("evaluate").inputs.artifacts | {name: {"sha256": "0" * 64}}
    toy.reissue("evaluate", inputs={"artifacts": artifacts})
    (toy / name).unlink()
    assert ("conflict", name) in verify(toy, "--allow-missing").found()


def test_a_comment_edit_is_stale_and_code_that_no_commit_holds_is_not(toy):
    toy.edit("code/data.py", "import harness", "import harness  # note")
    toy.commit()
    toy.write("code/lib/new.py", "")
    assert verify(toy).code == 1
    allowed = verify(toy, "--allow-stale")
    assert allowed.code == 0
    assert allowed.found() == {("stale", "code/data.py"), ("stale", "code/lib/new.py")}
    toy.git("checkout", "-q", "--orphan", "squashed")
    toy.commit()
    refused = verify(toy, "--allow-stale")
    assert refused.code == 1
    assert ("source", "code/data.py") in refused.found()


def test_stale_needs_one_commit_with_all_the_sources(toy):
    toy.git("checkout", "-q", "--orphan", "apart")
    toy.edit("code/gate.py", "import harness", "import harness  # note")
    toy.commit()
    toy.edit("code/gate.py", "  # note", "")
    toy.edit("code/lib/kernel.py", "rate\n", "rate  # note\n")
    toy.commit()
    assert ("source", "code/lib/kernel.py") in verify(toy, "--allow-stale").found()


def test_line_endings_and_bytecode(toy):
    toy.write("code/lib/__pycache__/x.pyc", "")
    assert verify(toy).code == 0
    (toy / "raw.csv").write_bytes((toy / "raw.csv").read_bytes().replace(b"\n", b"\r\n"))
    assert "raw.csv differs only in its line endings" in toy.harness("verify").out


def test_links_are_followed_and_a_dangling_source_is_never_allowed(toy, tmp_path):
    for name, lenient in ((WEIGHTS, 0), ("code/data.py", 1)):
        (toy / name).rename(tmp_path / "blob")
        (toy / name).symlink_to(tmp_path / "blob")
        assert name not in {found for _, found in verify(toy).found()}
        (tmp_path / "blob").unlink()
        assert f"{name} is a dangling link" in toy.harness("verify").out
        assert verify(toy).code == 3
        assert bool(verify(toy, "--allow-missing").code) == bool(lenient)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"accuracy": 0.95}, ("score", "scores.size.accuracy")),
        ({"macro_f1": 0.5}, ("score", "scores.size.macro_f1")),
        ({"accuracy": 0.95}, ("metrics", "artifacts/evaluate/metrics.json:size.accuracy")),
        ({"identity": "0" * 64}, ("identity", "scores.size.identity")),
    ],
)
def test_scores_are_worked_out_again(toy, change, finding):
    results = toy.receipt("evaluate").results
    toy.reissue(
        "evaluate", results=results | {"scores": {"size": results["scores"]["size"] | change}}
    )
    assert finding in verify(toy).found()
    assert toy.harness("verify").code == toy.harness("audit", "receipts/evaluate.json").code == 1


def test_a_recorded_weights_digest_is_worked_out_again(toy):
    outputs = toy.receipt("train").outputs
    toy.reissue("train", outputs=outputs | {WEIGHTS: outputs[WEIGHTS] | {"adapter": "0" * 64}})
    assert ("digest", f"{WEIGHTS} (adapter)") in verify(toy).found()


def test_a_missing_receipt_a_stage_that_is_gone_and_a_copy_are_findings(toy):
    (toy / "receipts/evaluate.json").rename(toy / "receipts/other.json")
    assert verify(toy).found() == {
        ("missing", "receipts/evaluate.json"),
        ("misnamed", "receipts/other.json"),
    }
    (toy / "receipts/other.json").rename(toy / "receipts/evaluate.json")
    toy.write("dvc.yaml", (toy / "dvc.yaml").read_text().partition("  evaluate:")[0])
    assert verify(toy).found() == {("orphan", "receipts/evaluate.json")}
    (toy / "dvc.yaml").unlink()
    assert len(verify(toy).found()) == 4


def test_no_receipts_is_not_a_pass(toy, bare):
    assert verify(bare, *LENIENT).code == 3
    shutil.rmtree(toy / "receipts")
    assert verify(toy, *LENIENT).code == 1


def test_a_lock_from_another_run_is_a_finding(toy):
    toy.git("checkout", "first", "--", "dvc.lock")
    assert [f["stage"] for f in verify(toy).json["findings"]] == ["train", "evaluate"]
    assert verify(toy).found() == {("lock", "dvc.lock")}


@pytest.mark.parametrize(
    "text",
    ["<<<<<<< HEAD\nstages:\n=======\n", "[1]", "[" * 100_000],
    ids=["conflict", "list", "deep"],
)
def test_an_unreadable_lock_is_named(toy, text):
    toy.write("dvc.lock", text)
    assert (verify(toy).code, verify(toy).found()) == (2, {("unreadable", "dvc.lock")})


def test_dvc_commit_does_not_launder_an_edit(toy):
    toy.edit("artifacts/data/test.txt", "19", "18")
    toy.dvc("commit", "-f")
    assert ("artifact", "artifacts/data/test.txt") in verify(toy).found()


def test_another_runtime_is_a_remark(toy, monkeypatch):
    runtime = toy.receipt("evaluate").inputs.runtime
    patched = {"harness": runtime["packages"]["harness"] | {"sha256": "0" * 64}}
    toy.reissue("evaluate", inputs={"runtime": runtime | {"packages": patched}})
    assert verify(toy).found("remarks") == {("runtime", "packages.harness.sha256")}
    monkeypatch.setenv("MKL_CBWR", "AVX2")
    assert ("runtime", "environment.MKL_CBWR") in verify(toy).found("remarks")
    assert toy.harness("verify").code == 0


def test_a_receipt_cannot_have_params_read_from_outside_the_project(bare, tmp_path):
    (tmp_path / "private.yaml").write_text("word: swordfish")
    bare.harness("run", "--", "true")
    bare.reissue("run", inputs={"params": {"../private.yaml:word": ""}})
    result = verify(bare)
    assert result.code == 2
    assert "swordfish" not in result.out


def test_an_altered_kept_receipt_is_a_finding(toy):
    toy.harness("keep")
    assert verify(toy).code == 0
    name = f"receipts/kept/{toy.receipt('gate').id}.json"
    toy.edit(name, '"error": 0', '"error": 1')
    assert verify(toy).found() == {("altered", name)}
