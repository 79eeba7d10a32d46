"""`replay` of what `harness run` recorded outside DVC, and of code in submodules."""

import sys

import pytest

from tests.toy.project import Scratch

SCORE = """\
import json, os, time
if not os.path.exists("done"):
    size = len(open("../model").read()) + int(os.environ.get("DRIFT", 0))
    json.dump({"size": size, "took": time.time()}, open(f"r_{time.time_ns()}.json", "w"))
    open("done", "w").close()
"""
FILE_URLS = ("-c", "protocol.file.allow=always")


@pytest.fixture
def project(bare):
    bare.git("init", "-q")
    bare.write("data", "rows")
    bare.write(".gitignore", "/model\n__pycache__\n")
    bare.write("scores/score.py", SCORE)
    bare.harness(
        "run", "--name=train", "--input=data", "--output=model", "--", "cp", "data", "model"
    )
    flags = ["--name=score", "--input=../model", "--input=../receipts/train.json", "--output=done"]
    flags += ["--metrics=r_*.json", "--ignore-metric=took"]
    assert Scratch(bare / "scores").harness("run", *flags, "--", "python", "score.py").code == 0
    bare.commit()
    return bare


def test_a_run_is_replayed_from_its_own_folder_with_its_flags(project, monkeypatch):
    assert project.harness("replay", "--json").json["same"] == ["train", "score"]
    monkeypatch.setenv("DRIFT", "1")
    replayed = project.harness("replay", "score", "--json")
    assert (replayed.code, replayed.json["same"], replayed.json["parted"]) == (1, [], "score")
    assert project.git("status", "--short") == ""


def test_an_input_that_cannot_be_had_is_made_again(project, tmp_path):
    replayed = project.clone(tmp_path / "clone").harness("replay", "score", "--json")
    assert (replayed.code, replayed.json["same"]) == (0, ["train", "score"])


@pytest.mark.parametrize("words", [["--api_key", "s3c"], ["/elsewhere/rows"]])
def test_a_command_that_is_not_whole_on_record_is_not_run(project, words):
    project.harness("run", "--", "true", *words)
    project.commit()
    replayed = project.harness("replay", "run", "--json")
    assert (replayed.code, replayed.found()) == (3, {("unrepeatable", "command")})
    assert "executes" not in replayed.err


def test_beside_a_pipeline_it_is_replayed_only_by_name(toy):
    toy.harness("run", "--", "true")
    toy.commit()
    replayed = toy.harness("replay", "--json")
    assert (replayed.code, "run" in replayed.json["same"]) == (0, False)
    assert ("left-out", "run") in replayed.found("remarks")


@pytest.fixture
def with_submodule(bare, tmp_path):
    """`lib` is a submodule, and has one of its own. The run is committed after its code."""
    inner, lib = Scratch(tmp_path / "inner"), Scratch(tmp_path / "lib")
    inner.write("util.py", "N = 1\n")
    lib.write("core.py", "from lib.inner.util import N\n")
    bare.write("t.py", "from lib.core import N\nopen('out', 'w').write(str(N))\n")
    for repository, child in ((inner, None), (lib, inner), (bare, lib)):
        repository.git("init", "-q")
        if child:
            repository.git(*FILE_URLS, "submodule", "add", "-q", child.root, child.root.name)
        repository.commit()
    bare.git(*FILE_URLS, "submodule", "update", "-q", "--init", "--recursive")
    bare.harness("run", "--source", "lib", "--output", "out", "--", "python", "-B", "t.py")
    bare.commit()
    return bare


def code_of(project, stage="run"):
    return project.harness("audit", f"receipts/{stage}.json", "--json").json["traces"][0]["code"]


def test_code_in_a_submodule_is_committed_replayed_and_can_be_stale(with_submodule):
    project, ran = with_submodule, with_submodule.git("rev-parse", "HEAD")
    assert code_of(project)["commit"] == ran
    project.write("lib/inner/util.py", "N = 2\n")
    for folder in ("lib/inner", "lib", "."):
        Scratch(project / folder).commit()
    verified = project.verify("--allow-stale")
    assert (verified.code, verified.found()) == (0, {("stale", "lib/inner/util.py")})
    assert project.harness("replay", "--rev", ran).code == 0
    assert project.harness("replay").code == 1


def test_an_edit_in_a_submodule_that_no_commit_holds_is_named(with_submodule):
    with_submodule.write("lib/inner/util.py", "N = 2\n")
    with_submodule.harness("run", "--", "python", "-B", "t.py")
    with_submodule.commit()
    assert code_of(with_submodule) is None
    assert (
        "none has this lib/inner/util.py"
        in with_submodule.harness("audit", "receipts/run.json").out
    )


def test_a_submodule_that_was_not_fetched_is_named_with_the_command(with_submodule, tmp_path):
    clone = with_submodule.clone(tmp_path / "clone")
    for command, code in ((["verify", "--allow-missing", "--allow-stale"], 1), (["replay"], 3)):
        done = clone.harness(*command)
        assert (done.code, "git submodule update --init" in done.out) == (code, True)


def test_a_redirect_and_a_pattern_for_dated_folders_are_repeated(bare):
    bare.git("init", "-q")
    bare.write("job.sh", "echo '{\"n\": 1}'; mkdir -p runs/$$; echo '{\"n\": 1}' >runs/$$/m.json")
    run = f"{sys.executable} -m harness run"
    bare.call("sh", "-c", f"{run} --name a --metrics m.json -- sh job.sh >m.json")
    bare.call("sh", "-c", f"{run} --name b --metrics 'runs/**/m.json' -- sh job.sh")
    bare.commit()
    assert bare.harness("replay", "--json").json["same"] == ["a", "b"]


def test_a_replay_never_passes_on_the_working_trees_code(bare, monkeypatch, tmp_path):
    bare.git("init", "-q")
    bare.write("src/util.py", "N = 1\n")
    monkeypatch.setenv("PYTHONPATH", str(bare / "src"))
    script = "import util; open('out', 'w').write(str(util.N))"
    bare.harness("run", "--output", "out", "--", "python", "-B", "-c", script)
    bare.commit()
    bare.write("src/util.py", "N = 2\n")
    assert bare.harness("replay").code == 0
    monkeypatch.delenv("PYTHONPATH")
    (site,) = tmp_path.glob("empty-python/lib/*/site-packages")
    (site / "editable.pth").write_text(str(bare / "src"))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "empty-python"))
    replayed = bare.harness("replay", "--json")
    assert (replayed.code, replayed.only("live-code")["found"]) == (3, "src/util.py")


def test_code_and_a_neighbouring_input_that_come_from_dvc_are_fetched(bare, tmp_path):
    bare.git("init", "-q")
    bare.dvc("init", "-q")
    bare.write("rows", "1")
    project = Scratch(bare / "project")
    project.write("model/net.py", "N = 1\n")
    project.write("t.py", "from model.net import N\nopen('out', 'w').write(open('../rows').read())")
    outs = "[out, {receipts/job.json: {cache: false, persist: true}}]"
    stage = f"cmd: harness run -- python -B t.py, deps: [t.py, model, ../rows], outs: {outs}"
    project.write("dvc.yaml", f"stages: {{job: {{{stage}}}}}")
    bare.dvc("add", "rows", "project/model")
    bare.dvc("remote", "add", "-d", "store", tmp_path / "store")
    project.dvc("repro")
    project.dvc("push")
    bare.commit()
    clone = Scratch(bare.clone(tmp_path / "clone") / "project")
    assert (clone.verify().code, clone.verify("--allow-missing").code) == (3, 0)
    assert code_of(clone, "job")["commit"] == bare.git("rev-parse", "HEAD")
    assert clone.harness("replay", "--json").json["same"] == ["job"]
