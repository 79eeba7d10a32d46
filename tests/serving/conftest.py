"""A small Qwen3.5, trained and exported by the `export` stage, and a real server of that."""

import pytest

from benchmarks.serving import projects
from benchmarks.serving.servers import ELSEWHERE, KEY
from harness.export.gguf.programs import started
from tests.toy.project import Scratch, isolate

MODEL = "artifacts/export/model"


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("served") / "project"
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        projects.start_qwen(root)
        project = Scratch(root)
        assert project.harness("init", "--export").code == 0
        # One row of the few here is more than the usual allowance.
        projects.set_params(root, {"export": {"format": "gguf-lora", "max_drop": 0.1}})
        projects.run(root, "dvc", "repro")
        project.commit()
    return project


@pytest.fixture
def project(exported, isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("HARNESS_API_KEY", KEY)
    return exported.copy(tmp_path / "project")


@pytest.fixture(scope="session")
def serve(exported):
    """The exported base, with these options. `ADAPTER` in one stands for the exported adapter."""

    def serve(*options):
        named = [str(x).replace("ADAPTER", str(exported / MODEL / "adapter.gguf")) for x in options]
        base = exported / MODEL / "base.gguf"
        return started(["--model", base, "--jinja", *ELSEWHERE, *named], KEY)

    return serve


@pytest.fixture(scope="module")
def right(serve):
    with serve("--lora", "ADAPTER") as url:
        yield url
