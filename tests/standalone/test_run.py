"""`harness run`."""

import signal
import subprocess
import sys
import venv

import pytest

HARNESS = [sys.executable, "-m", "harness"]


def shell(project, script, *flags):
    return project.harness("run", *flags, "--", "sh", "-c", script)


def test_a_program_gets_a_receipt_in_a_folder_without_git_or_dvc(bare):
    bare.write("job.sh", "mkdir -p out; cp in/a out/a; date +%N >out/run.log")
    bare.write("in/a", "data")
    bare.write("settings.toml", "")
    flags = ("--source", "settings.toml", "--input", "in", "--output", "out", "--ignore", "*.log")
    receipts = []
    for _ in range(2):
        assert bare.harness("run", "--name", "job", *flags, "--", "sh", "job.sh").code == 0
        receipts.append(bare.receipt("job"))
    assert receipts[0].id == receipts[1].id
    inputs = receipts[0].inputs
    assert (list(inputs.sources), list(inputs.artifacts)) == (["job.sh", "settings.toml"], ["in/a"])
    assert (list(receipts[0].outputs), inputs.declaration["imports"]) == (["out/a"], "unchecked")
    assert bare.harness("verify").code == 0
    bare.write("in/b", "")
    bare.write("out/b", "")
    assert bare.harness("verify", "--json").found() == {("artifact", "in/b"), ("artifact", "out/b")}


def test_an_old_file_is_neither_removed_nor_claimed(bare):
    bare.write("out/old", "mine")
    assert "did not write out" in shell(bare, "true", "--output", "out").err
    assert shell(bare, "echo >out/new", "--output", "out").code == 0
    assert (list(bare.receipt("run").outputs), (bare / "out/old").read_text()) == (
        ["out/new"],
        "mine",
    )
    assert bare.harness("verify").code == 0


def test_timestamped_results_are_compared_by_their_numbers(bare):
    def evaluate(day, accuracy):
        results = f'{{"date": {day}, "results": {{"time_qa": {{"acc": {accuracy}}}}}}}'
        bare.write("next", results)
        bare.write("day", f"2030-01-0{day}T10-00-00.1")
        return shell(bare, "cp next results_$(cat day).json", "--metrics", "results_*.json")

    bare.git("init", "-q")
    evaluate(1, 0.5)
    bare.commit()
    evaluate(2, 0.5)
    assert bare.receipt("run").results == {"metrics": {"time_qa.acc": 0.5}}
    assert bare.harness("diff").code == bare.harness("verify").code == 0
    evaluate(3, 0.6)
    assert ("nondeterministic", "input_id") in bare.harness("diff", "--json").found()
    bare.reissue("run", results={"metrics": {"time_qa.acc": 0.9}})
    assert bare.harness("verify", "--json").found() == {("score", "time_qa.acc")}
    assert "wrote no file that matches" in shell(bare, "true", "--metrics", "results_*.json").err


@pytest.mark.parametrize(
    ("command", "code"), [(["sh", "-c", "exit 7"], 7), (["no-such-tool"], 127)]
)
def test_a_failed_command_passes_its_code_and_leaves_no_passing_receipt(bare, command, code):
    shell(bare, "true")
    assert bare.harness("run", "--", *command).code == code
    assert bare.receipt("run").verdict == "fail"
    assert bare.harness("verify").code == 1


@pytest.mark.parametrize(
    "flags",
    [
        ["--input", "absent"],
        ["--input", "receipts"],
        ["--output", "."],
        ["--output", "../up"],
        ["--name", "../x"],
    ],
    ids=str,
)
def test_bad_usage_runs_nothing(bare, flags):
    assert shell(bare, "touch ran", *flags).code == 2
    assert not (bare / "ran").exists()


@pytest.mark.parametrize(("trap", "code"), [("exit 5", 5), ("exit 0", -15), ("kill -9 $$", -9)])
def test_a_signal_reaches_the_child_and_a_stopped_run_does_not_pass(bare, trap, code):
    script = f"trap 'touch got; {trap}' TERM; echo ready; while :; do sleep 0.02; done"
    command = [*HARNESS, "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, cwd=bare.root, stdout=subprocess.PIPE) as wrapper:
        assert wrapper.stdout.readline() == b"ready\n"
        wrapper.send_signal(signal.SIGTERM)
    assert (wrapper.returncode, bare.receipt("run").verdict) == (code, "fail")
    assert (bare / "got").exists()


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="no real-time signals")
def test_a_signal_without_a_name_leaves_a_failing_receipt(bare):
    number = signal.SIGRTMIN + 1
    done = bare.call(*HARNESS, "run", "--", "sh", "-c", f"kill -{number} $$", check=False)
    failures = bare.receipt("run").results["failures"]
    assert (done.code, failures) == (-number, [f"the command ended with signal {number}"])


def test_a_child_that_outlives_a_killed_wrapper_keeps_the_lock(bare):
    script = "echo ready; until [ -e go ]; do sleep 0.02; done; echo first >>order"
    options = {"cwd": bare.root, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*HARNESS, "run", "--", "sh", "-c", script], **options) as first:
        first.stdout.readline()
        first.kill()
    later = [*HARNESS, "run", "--", "sh", "-c", "echo second >>order"]
    with subprocess.Popen(later, **options) as second:
        said = second.stdout.readline()
        bare.write("go", "")
    assert b"waiting for another run" in said
    assert (bare / "order").read_text().split() == ["first", "second"]


def test_a_child_that_records_itself_is_refused_and_does_not_hang(bare):
    wrapper = [*HARNESS, "run", "--python", "python", "--"]
    done = bare.call(*wrapper, *wrapper, "true", check=False, timeout=60)
    assert done.code == 2
    assert "records its own receipt" in done.err


def test_the_runtime_is_that_of_the_childs_environment(bare, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "Peft-9.9.dist-info").mkdir()
    (site / "Peft-9.9.dist-info/METADATA").write_text("Name: Peft\nVersion: 9.9\n")
    (site / "peft.py").write_text("")
    python = tmp_path / "env/bin/python"
    bare.write("tool", f"#!{python}\n")
    (bare / "tool").chmod(0o755)
    seen = set()
    for command in (["--", python, "-c", ""], ["--", "./tool"], ["--python", python, "--", "true"]):
        assert bare.harness("run", *command).code == 0
        runtime = bare.receipt("run").inputs.runtime
        assert (runtime["distributions"], list(runtime["packages"])) == ({"peft": "9.9"}, ["peft"])
        seen.add(runtime["packages"]["peft"]["sha256"])
        (site / "peft.py").write_text(f"patched = {len(seen)}")
    assert len(seen) == 3
    assert str(tmp_path) not in (bare / "receipts/run.json").read_text()


STAGES = """\
stages:
  plain:
    cmd: harness run -- sh job.sh plain
    outs:
      - plain.txt  #plain
  listed:
    foreach: [a]
    do:
      cmd: harness run -- sh job.sh ${item}
      outs:
      - ${item}.txt  #listed
  mapped:
    foreach: [{name: b}]
    do:
      cmd: harness run -- sh job.sh ${item.name}
      outs:
      - ${item.name}.txt  #mapped
  grid:
    matrix: {x: [c], y: [1, 2]}
    wdir: sub
    cmd: harness run -- sh ../job.sh ${item.x}${item.y}
    outs:
      - ${item.x}${item.y}.txt  #grid
"""


def test_existing_dvc_stages_need_only_the_lines_that_it_prints(bare, monkeypatch):
    bare.write("dvc.yaml", STAGES)
    bare.write("job.sh", "echo $1 >$1.txt")
    (bare / "sub").mkdir()
    bare.dvc("init", "--no-scm", "-q")
    assert ("missing", "receipts/plain.json") in bare.harness("verify", "--json").found()
    for stage in ("plain", "listed@a", "mapped@0", "grid@c-1"):
        with monkeypatch.context() as patch:
            patch.setenv("DVC_STAGE", stage)
            refused = shell(bare, "true")
        assert refused.code == 2
        bare.edit("dvc.yaml", f"#{stage.split('@')[0]}\n", "\n" + refused.err.partition("\n")[2])
    bare.dvc("repro")
    verified = bare.harness("verify", "--json")
    assert verified.code == 0
    assert set(verified.json["receipts"]) == {
        "plain",
        "listed@a",
        "mapped@b",
        "grid@c-1",
        "grid@c-2",
    }
    assert list(bare.receipt("grid@c-2").outputs) == ["sub/c2.txt"]
    bare.edit("job.sh", "echo", "printf")
    assert ("source", "job.sh") in bare.harness("verify", "--json").found()
