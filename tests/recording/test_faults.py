"""Kills, full disks and second writers: verify never passes a wrong state, and repro recovers."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.toy.project import Scratch, isolate

PIPELINE = """\
stages:
  work:
    cmd: python work.py
    deps: [work.py, in.txt]
    outs:
      - out
      - receipts/work.json: {cache: false, persist: true}
"""
# FAULT names the moment: the nth change to the file system, a full disk, or a wait half-way.
WORK = """\
import os, pathlib, resource, sys, time
import harness
import harness.recording.stage

fault, changes = os.environ.get("FAULT", ""), 0

def die_at_nth_change(event, arguments):
    global changes
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    ours = str(arguments[0]).startswith(os.getcwd()) if arguments else False
    if ours and (writes or event in ("os.remove", "os.rename", "os.rmdir")):
        changes += 1
        if str(changes) == fault:
            os.kill(os.getpid(), 9)

sys.addaudithook(die_at_nth_change)
with harness.stage(packages=()) as run:
    if fault.startswith("full"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(fault[4:]),) * 2)
    text = run.input("in.txt").read_text()
    run.output("out/a").write_text(text)
    if fault == "wait":
        pathlib.Path("waiting").touch()
        while not os.path.exists("go"):
            time.sleep(0.01)
    run.output("out/b").write_text(text)
"""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        project = Scratch(tmp_path_factory.mktemp("faults"))
        for name, text in {"dvc.yaml": PIPELINE, "work.py": WORK, "in.txt": "old"}.items():
            project.write(name, text)
        project.dvc("init", "--no-scm", "-q")
        project.dvc("repro")
        project.write("in.txt", "new")
        return project


@pytest.fixture
def project(template, isolated, tmp_path):
    return template.copy(tmp_path / "project")


def faulty(fault):
    return os.environ | {"FAULT": str(fault), "DVC_STAGE": "work"}


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def require_recovery(project):
    project.dvc("repro")
    assert project.harness("verify").code == 0
    assert [(project / name).read_text() for name in ("out/a", "out/b")] == ["new", "new"]
    assert [path.name for path in (project / "receipts").iterdir()] == ["work.json"]


def test_a_kill_before_any_change_to_the_disk_never_passes(project, tmp_path):
    for moment in range(1, 30):
        killed = project.copy(tmp_path / str(moment))
        if killed.call("python", "work.py", env=faulty(moment), check=False).code == 0:
            break
        assert killed.harness("verify", "--allow-missing", "--allow-stale").code == 1
        if list(killed.root.glob("receipts/.*.tmp")):
            with_a_draft = killed
    assert 6 < moment < 29
    require_recovery(with_a_draft)


@pytest.mark.parametrize("room", [1, 200], ids=["for an output", "for the receipt"])
def test_a_full_disk_gives_one_line_and_no_receipt(project, room):
    done = project.call("python", "work.py", env=faulty(f"full{room}"), check=False)
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert "cannot write" in done.err
    assert list((project / "receipts").iterdir()) == []
    assert project.harness("verify").code == 1
    if room > 1:
        require_recovery(project)


@pytest.mark.parametrize("second_is_killed", [False, True])
def test_a_stage_that_outlives_dvc_holds_off_a_second_writer(project, second_is_killed):
    repro = [sys.executable, "-m", "dvc", "repro"]
    options = {"cwd": project.root, "stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(repro, env=os.environ | {"FAULT": "wait"}, **options) as first:
        try:
            wait_for(project / "waiting")
            first.kill()
            first.wait()
            with subprocess.Popen(repro, stderr=subprocess.PIPE, text=True, **options) as second:
                assert any("waiting for another run" in line for line in second.stderr)
                if second_is_killed:
                    os.killpg(second.pid, signal.SIGKILL)
                project.write("go", "")
        finally:
            project.write("go", "")
    if second_is_killed:
        # The second DVC removed out/a under the first writer, which cannot know.
        wait_for(project / "receipts/work.json")
        assert ("lock", "dvc.lock") in project.harness("verify", "--json").found()
    else:
        assert second.returncode == 0
    require_recovery(project)
