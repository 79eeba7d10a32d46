"""A run claims only what it wrote, and all of it; and it checks before it works."""

import os
import subprocess
import sys

import pytest

from harness.recording import run, snapshot

STAGE = """\
stages:
  job:
    cmd: {command}
    deps: [job.sh, model.txt]
    outs:
      - receipts/job.json: {{cache: false, persist: true}}
      - {out}: {{cache: false, persist: {persist}}}
"""


def pipeline(project, script, command="harness run -- sh job.sh", out="out", persist="true"):
    project.write("dvc.yaml", STAGE.format(command=command, out=out, persist=persist))
    project.write("job.sh", script)
    project.write("model.txt", "old")
    project.dvc("init", "--no-scm", "-q")
    return project.dvc("repro")


def shell(project, script, *flags):
    return project.harness("run", *flags, "--", "sh", "-c", script)


def test_a_persisted_output_that_was_left_alone_fails_the_run(bare):
    pipeline(bare, "[ -e out ] || cp model.txt out")
    assert list(bare.receipt("job").outputs) == ["out"]
    bare.write("model.txt", "new")
    assert "did not write out" in bare.dvc("repro", check=False).err
    assert (bare / "out").read_text() == "old"
    assert not (bare / "receipts/job.json").exists()


def test_older_files_in_a_persisted_folder_are_named_and_not_claimed(bare):
    pipeline(bare, "mkdir -p out; touch out/$(cat model.txt)")
    bare.write("model.txt", "new")
    assert "did not write 'out/old'" in bare.dvc("repro").err
    assert list(bare.receipt("job").outputs) == ["out/new"]
    verified = bare.verify()
    assert (verified.code, verified.only("leftovers", "remarks")["found"]) == (0, ["out/old"])


@pytest.mark.parametrize(
    "command",
    [
        "harness run -- sh job.sh >out/a",
        "echo kept >out/a && harness run -- sh job.sh >>out/a",
        "harness run -- sh job.sh | tee out/a",
    ],
)
def test_an_output_that_the_shell_has_opened_is_kept_and_claimed(bare, command):
    pipeline(bare, "cat model.txt", f"mkdir out && {command}", persist="false")
    bare.write("model.txt", "new")
    bare.dvc("repro")
    assert (bare / "out/a").read_text() == ("kept\nnew" if "kept" in command else "new")
    assert (list(bare.receipt("job").outputs), bare.verify().code) == (["out/a"], 0)


@pytest.mark.parametrize("pattern", ["runs", "run*", "./runs/"])
def test_a_pattern_that_matches_a_folder_above_the_output_is_for_what_is_inside(bare, pattern):
    script = "mkdir -p runs/a/runs; echo A >runs/a/model; touch runs/a/runs/events"
    assert shell(bare, script, "--output", "runs/a", "--ignore", pattern).code == 0
    assert list(bare.receipt("run").outputs) == ["runs/a/model"]
    bare.write("runs/a/model", "B")
    assert bare.verify().found() == {("artifact", "runs/a/model")}


def test_an_output_that_is_ignored_whole_is_said_to_be(bare):
    done = shell(bare, "mkdir out; touch out/model.bin", "--output", "out", "--ignore", "*.bin")
    assert "leaves out all of 'out'" in done.err
    assert bare.verify().only("ignored", "remarks")["found"] == ["out"]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--output", "out"], 2),
        (["--output", "out/a/part"], 2),
        (["--metrics", "out/a/*.json"], 2),
        (["--metrics", "*.json"], 2),
        (["--output", "out/b"], 0),
    ],
    ids=str,
)
def test_two_runs_at_once_cannot_share_an_output(bare, flags, code):
    waiting = "echo ready; until [ -e go ]; do sleep 0.02; done; mkdir -p out/a; cp next m.json"
    bare.write("next", '{"n": 1}')
    first = ["run", "--name", "first", "--output", "out/a", "--metrics", "m.json"]
    command = [sys.executable, "-m", "harness", *first, "--", "sh", "-c", waiting]
    with subprocess.Popen(command, cwd=bare.root, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        second = shell(bare, "mkdir -p out; touch out/b", *flags)
        bare.write("go", "")
    assert (second.code, "first is running" in second.err) == (code, bool(code))
    assert ((bare / "out/b").exists(), running.returncode) == (not code, 0)
    assert shell(bare, "touch out/c", "--output", "out").code == 0


@pytest.mark.parametrize("module", [snapshot, run], ids=["by their names", "once digested"])
def test_too_many_inputs_are_refused_before_the_work(bare, monkeypatch, module):
    assert shell(bare, "true").code == 0
    last = bare.receipt("run").id
    for number in range(40):
        bare.write(f"in/{number}", "")
    monkeypatch.setattr(module, "MAX_RECEIPT_BYTES", 3000)
    refused = shell(bare, "touch ran", "--input", "in")
    assert (refused.code, "a receipt of 40 files" in refused.err) == (2, True)
    assert (bare.receipt("run").id, (bare / "ran").exists()) == (last, False)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--metrics", "scores.csv"], "not JSON, YAML or TOML"),
        (["--metrics", "../*.json"], "outside the project"),
        (["--input", "x" * 300], "does not exist"),
        (["--output", "x" * 300], "too long"),
        (["--name", "é" * 200], "too long"),
        (["--input", "odd"], "odd/"),
    ],
    ids=["csv", "outside", "long input", "long output", "long name", "a name that is not text"],
)
def test_what_would_cost_the_receipt_is_refused_before_the_work(bare, flags, cause):
    bare.write(os.fsdecode(b"odd/\xff"), "")
    refused = shell(bare, "touch ran", *flags)
    assert (refused.code, (bare / "ran").exists()) == (2, False)
    assert cause in refused.err


@pytest.mark.parametrize("folder", ["receipts", "out"])
def test_a_folder_that_cannot_be_written_is_named_in_one_line_before_the_work(bare, folder):
    script = "import harness\nwith harness.stage(packages=[]) as run:\n"
    script += "    open('ran', 'w'), run.output('out/a').touch()\n"
    pipeline(bare, script, f"{sys.executable} job.sh", out="out/a")
    (bare / "ran").unlink()
    (bare / folder).chmod(0o555)
    # Root writes anywhere, unless it gives that right up.
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    environment = os.environ | {"DVC_STAGE": "job"}
    done = bare.call(*plain, sys.executable, "job.sh", env=environment, check=False)
    assert (done.code, done.err.count("\n"), (bare / "ran").exists()) == (2, 1, False)
    assert f"the folder {folder}: Permission denied" in done.err
    assert bare.verify().code == 0


def test_a_nul_in_a_path_of_the_pipeline_is_named(bare):
    bare.write("dvc.yaml", 'stages: {job: {cmd: "true", deps: ["a\\0b"]}}')
    refused = bare.harness("verify")
    assert (refused.code, "has a NUL in it" in refused.err) == (2, True)


def test_an_old_file_that_the_shell_opens_for_appending_is_not_claimed(bare):
    bare.write("out", "old")
    command = f"{sys.executable} -m harness run --output out -- true >>out"
    assert "did not write out" in bare.call("sh", "-c", command, check=False).err


def test_the_runs_own_notes_are_in_the_log_that_it_digests(bare):
    pipeline(bare, "true", "harness run -- sh job.sh >out 2>&1", persist="false")
    assert ("note:" in (bare / "out").read_text(), bare.verify().code) == (True, 0)


def test_a_score_of_a_file_that_the_cited_run_left_alone_says_so(bare):
    bare.git("init", "-q")
    for script in ("mkdir out; touch out/model out/log", "echo >>out/log"):
        bare.commit()
        shell(bare, script, "--name", "train", "--output", "out")
    scored = shell(bare, "true", "--input", "out", "--input", "receipts/train.json")
    assert "it reads 'out/model', which the run that it cites did not write" in scored.err
    audited = bare.harness("audit", "receipts/run.json", "--json")
    assert audited.only("leftovers", "remarks")["found"] == ["out/model"]
    assert "out/model   not written by this run" in bare.harness("diff").out


def test_a_file_that_the_command_names_and_nobody_declares_is_spoken_of(bare):
    for name in ("model/weights", "rows", "declared", "train/old"):
        bare.write(name, "")
    words = ["true", "train", "--model", "model", "data=rows", "declared"]
    assert "'model', 'rows'" in bare.harness("run", "--input", "declared", "--", *words).err
    assert bare.verify().only("undeclared-files", "remarks")["found"] == ["model", "rows"]
