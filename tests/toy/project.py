"""A scratch project, driven through real git, real DVC and the `harness` command."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy
from attrs import evolve
from safetensors.numpy import save_file

from harness.cli import main
from harness.receipts.codec import read_receipt, write_receipt

HERE = Path(__file__).parent
ADAPTER = "artifacts/train/adapter"
WEIGHTS = f"{ADAPTER}/adapter_model.safetensors"
PREDICTIONS = "artifacts/evaluate/predictions.jsonl"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def found(self, key="findings"):
        return {(finding["kind"], finding["name"]) for finding in self.json[key]}

    def only(self, kind, key="findings"):
        (finding,) = [finding for finding in self.json[key] if finding["kind"] == kind]
        return finding


class Scratch:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.root / name

    def harness(self, *arguments):
        """In this process, which saves starting Python."""
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.chdir(self.root),
            mock.patch.object(sys, "argv", ["harness", *map(str, arguments)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as stop:
                return Result(stop.code or 0, out.getvalue(), err.getvalue())
        raise AssertionError("harness did not exit")

    def call(self, *command, check=True, **options):
        done = subprocess.run(
            list(map(str, command)), cwd=self.root, capture_output=True, text=True, **options
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    def git(self, *arguments):
        return self.call("git", *arguments).out.strip()

    def dvc(self, *arguments, **options):
        return self.call(sys.executable, "-m", "dvc", *arguments, **options)

    def repro(self, *arguments, **variables):
        """The stages that ran, with what DVC printed."""
        done = self.dvc("repro", *arguments, env=os.environ | variables, check=False)
        return re.findall(r"Running stage '(\w+)'", done.out), done

    def stage(self, name, **variables):
        """One stage of `build_job`'s project, without the second that DVC takes to start."""
        environment = os.environ | variables | {"DVC_STAGE": name}
        return self.call("python", "stages.py", env=environment, check=False)

    def freeze(self, stage):
        self.edit("dvc.yaml", f"\n  {stage}:\n", f"\n  {stage}:\n    frozen: true\n")

    def verify(self, *flags):
        return self.harness("verify", "--json", *flags)

    def commit(self, message="Change"):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def write(self, name, text):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_text(text)

    def edit(self, name, old, new):
        text = (self / name).read_text()
        assert old in text
        (self / name).write_text(text.replace(old, new))

    def receipt(self, stage):
        return read_receipt(self / f"receipts/{stage}.json")

    def reissue(self, stage, /, *, inputs=None, **changes):
        """An intact receipt that says something else, as a faulty stage would write it."""
        receipt = self.receipt(stage)
        receipt = evolve(receipt, inputs=evolve(receipt.inputs, **inputs or {}), **changes)
        write_receipt(self / f"receipts/{stage}.json", receipt)
        return receipt

    def copy(self, root):
        shutil.copytree(self.root, root, symlinks=True)
        return Scratch(root)

    def clone(self, root, *options):
        self.git("clone", "-q", *options, self.root.as_uri(), root)
        return Scratch(root)


def isolate(patch, home):
    """Nothing of the user's git or DVC set-up is read, and nothing of theirs is written."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "DVC_"))]:
        patch.delenv(name)
    patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("HARNESS_CACHE", "DVC_SITE_CACHE_DIR", "DVC_GLOBAL_CONFIG_DIR"):
        patch.setenv(name, str(home / name.lower()))
    patch.setenv("DVC_NO_ANALYTICS", "1")
    patch.setenv("DVC_TEST", "true")  # no check for updates
    patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for role in ("AUTHOR", "COMMITTER"):
        patch.setenv(f"GIT_{role}_NAME", "Toy")
        patch.setenv(f"GIT_{role}_EMAIL", "toy@example.invalid")


def prefer_an_empty_python(patch, folder):
    """`harness run` digests the packages of the Python on PATH, and ours has torch."""
    venv.create(folder, symlinks=True)
    patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)


def build_toy(root):
    """Two commits: `first` scores 70% at a rate of 1, and `main` 90% at a rate of 2."""
    toy = Scratch(root)
    shutil.copytree(HERE / "code", toy / "code", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(HERE / "pipeline.yaml", toy / "dvc.yaml")
    toy.write("params.yaml", "gate:\n  bound: 0.5\ntrain:\n  lr: 1\n  shuffle: 1\n")
    toy.write("raw.csv", "".join(f"{number}\n" for number in range(20)))
    for ignore in (".gitignore", ".dvcignore"):
        toy.write(ignore, "__pycache__\n")
    toy.git("init", "-q", "-b", "main")
    toy.dvc("init", "-q")
    toy.dvc("repro")
    toy.git("tag", "first", toy.commit("Train at a rate of 1"))
    toy.edit("params.yaml", "lr: 1", "lr: 2")
    toy.dvc("repro")
    toy.commit("Train at a rate of 2")
    return toy


JOB_PARAMS = """\
runtime: {threads: 2}
data:
  train: rows/train.csv
  validation: ../validation.csv
  test: rows/test.csv
  suffix: " /"
model:
  base: base
gate: {seed: 0}
train:
  lr: 2
  seed: 0
"""


def write_base(folder):
    folder.mkdir(parents=True)
    save_file({"q.weight": numpy.ones(4, "float32")}, folder / "model.safetensors")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text("{}")


def build_job(folder):
    """A probe, and inputs that params name and git lacks. Scores 90%, and 80% on validation."""
    job = Scratch(folder / "job")
    shutil.copy(HERE / "job/stages.py", job.root)
    shutil.copy(HERE / "job/pipeline.yaml", job / "dvc.yaml")
    job.write("params.yaml", JOB_PARAMS)
    splits = {"rows/train": range(17, 30), "rows/test": range(20), "../validation": range(5, 15)}
    for name, numbers in splits.items():
        job.write(f"{name}.csv", "".join(f"{number}\n" for number in numbers))
    write_base(job / "base")
    job.write(".gitignore", "/artifacts/probe/\n/rows/\n*.safetensors\n")
    job.git("init", "-q", "-b", "main")
    job.dvc("init", "-q")
    job.dvc("repro")
    job.commit("Train")
    return job
