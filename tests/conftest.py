"""Scratch projects for the tests of recording and review."""

import pytest

from harness.recording.process import log_to_stderr
from tests.toy.project import Scratch, build_toy, isolate, prefer_an_empty_python


@pytest.fixture(autouse=True, scope="session")
def _log_as_a_command_does():
    """Or the log would go where it does only after some test had called an entry point."""
    log_to_stderr()


@pytest.fixture
def isolated(monkeypatch, tmp_path_factory):
    isolate(monkeypatch, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def toy_template(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        return build_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def toy(toy_template, isolated, tmp_path):
    """A four-stage pipeline without torch, run and committed twice."""
    return toy_template.copy(tmp_path / "toy")


@pytest.fixture
def empty_python(isolated, monkeypatch, tmp_path):
    prefer_an_empty_python(monkeypatch, tmp_path / "empty-python")


@pytest.fixture
def bare(empty_python, tmp_path):
    """An empty folder: no git, no DVC."""
    return Scratch(tmp_path / "bare")
