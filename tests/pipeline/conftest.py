"""A user's project, from `harness init`: a checkpoint laid out as Qwen3.5's, and one CSV."""

import multiprocessing
import random
import shutil
from pathlib import Path

import pytest

from tests.models.checkpoints import write_checkpoint
from tests.pipeline.driving import cached, run, set_params
from tests.pipeline.forked import Forked


@pytest.fixture(scope="session")
def own_finished(tmp_path_factory):
    place = tmp_path_factory.mktemp("own")
    project = place / "project"
    write_checkpoint(place / "base", "wrapper")
    assert run(place, "harness", "init", "project").returncode == 0
    draw = random.Random(0)
    texts = ["".join(draw.choices("xyz0123", k=draw.randint(2, 14))) for _ in range(200)]
    lines = (f"{text};{'NA' if text[-1].isdigit() else '007'};{len(text) % 2}" for text in texts)
    (project / "rows.csv").write_text("\n".join(["Text;type;backbone", *lines]), "utf-16")
    set_params(
        project,
        runtime={"threads": 1},
        kernels={"check": [], "backends": ["torch"]},
        model={"base": str(place / "base")},
        data={"train": "rows.csv", "validation": 0.1, "test": 0.2, "text": "text"}
        | {"labels": ["type", "backbone"], "suffix": "=", "max_tokens": 12},
        # Five micro-batches, which neither two ranks nor four divide.
        train={"steps": 12, "batch": 10, "micro_batch": 2, "dropout": 0.1, "checkpoint_every": 2},
    )
    done = run(project, "dvc", "repro", **cached(place / "cache"))
    assert (done.returncode, done.stdout.count("gates passed, in")) == (0, 2), done.stdout
    assert "earlier on this machine" not in done.stdout
    return project


@pytest.fixture
def own(own_finished, tmp_path):
    return Path(shutil.copytree(own_finished, tmp_path / "project"))


@pytest.fixture
def forked(own, tmp_path):
    return forked_in(own, tmp_path)


def forked_in(project, scratch):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.imports"])
    return Forked(context, project, scratch / "logs")
