"""The example workflow's steps, with a stand-in for `gh` that keeps a pull request's comments."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from harness.project.params import read_mapping

ROOT = Path(__file__).parents[2]
BOT = {"login": "github-actions[bot]"}
GH = """
import argparse, json, pathlib, subprocess, sys
parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["api"])
parser.add_argument("path")
for flag in ("--method", "--field", "--jq"):
    parser.add_argument(flag)
for flag in ("--paginate", "--silent"):
    parser.add_argument(flag, action="store_true")
asked, file = parser.parse_args(), pathlib.Path(sys.argv[0]).with_name("comments.json")
comments, path = json.loads(file.read_text()), asked.path.removeprefix("repos/o/r/issues/")
body = asked.field and pathlib.Path(asked.field.removeprefix("body=@")).read_text()
assert len(body or "") <= 65536
if asked.method == "PATCH":
    [comment] = (one for one in comments if path == f"comments/{one['id']}")
    comment["body"] = body
else:
    assert path == "5/comments"
    if asked.method == "POST":
        user = {"login": "github-actions[bot]"}
        comments.append({"id": len(comments), "user": user, "body": body})
    else:
        for page in comments if asked.paginate else comments[:1]:
            subprocess.run(["jq", "-r", asked.jq], input=json.dumps([page]), text=True, check=True)
file.write_text(json.dumps(comments))
"""


def step(name):
    steps = read_mapping(ROOT / "examples/ci/receipts.yml")["jobs"]["receipts"]["steps"]
    return ["bash", "-e", "-c", next(step["run"] for step in steps if step.get("name") == name)]


@pytest.fixture
def runner(isolated, tmp_path):
    (tmp_path / "gh").write_text(f"#!{sys.executable}{GH}")
    (tmp_path / "gh").chmod(0o755)
    return os.environ | {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "BASE": "first",
        "PR": "5",
        "GITHUB_REPOSITORY": "o/r",
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary"),
    }


def test_the_workflow_verifies_and_writes_the_diff(toy, runner, tmp_path):
    clone = toy.clone(tmp_path / "clone")
    for name in ("Verify", "Diff"):
        clone.call(*step(name), env=runner)
    assert "train.lr" in (tmp_path / "diff.md").read_text()
    clone.edit("params.yaml", "lr: 2", "lr: 3")
    assert clone.call(*step("Verify"), check=False).code == 1


@pytest.mark.skipif(not shutil.which("jq"), reason="the stand-in for gh needs jq")
def test_the_workflow_edits_its_own_comment_and_no_other(bare, runner, tmp_path):
    file = tmp_path / "comments.json"

    def after_posting(diff, comments):
        file.write_text(json.dumps(comments))
        (tmp_path / "diff.md").write_text(diff)
        bare.call(*step("Comment"), env=runner)
        return json.loads(file.read_text())

    coverage = {"id": 0, "user": BOT, "body": "Coverage: 90%"}
    kept, own = after_posting("first $(diff)", [coverage])
    assert (kept, own["body"].endswith("\nfirst $(diff)")) == (coverage, True)

    copied = own | {"id": 2, "user": {"login": "reviewer"}}
    quoted = {"id": 3, "user": BOT, "body": f"> {own['body']}"}
    edited = own | {"body": own["body"].replace("first $(diff)", "second")}
    thread = [coverage, own, copied, quoted]
    assert after_posting("second", thread) == [coverage, edited, copied, quoted]
    assert "too long for a comment" in after_posting("x" * 70_000, thread)[1]["body"]
