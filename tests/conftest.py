"""Scratch projects for the tests of recording and review, and what `make test-quick` leaves out."""

import os
from pathlib import Path

import pytest

from harness.recording.process import log_to_stderr
from tests.toy.project import Scratch, build_toy, isolate, prefer_an_empty_python

# A test of a gate must run it.
os.environ["HARNESS_GATE_CACHE"] = "off"

# Most tests here start DVC, torch or many processes. Elsewhere, a slow test has its own mark.
SLOW = (
    "adapters/test_saved_folder.py",
    "adapters/test_sharding.py",
    "cli/test_ci_example.py",
    "data/test_data_stage.py",
    "docs/test_contributing.py",
    "evaluation/test_evaluate_command.py",
    "evaluation/test_peft_sweep.py",
    "export",
    "gates/test_family_gates.py",
    "gates/test_planted_faults.py",
    "integrations",
    "pipeline",
    "publish",
    "recording/test_faults.py",
    "release/test_release_project.py",
    "release/test_stored_receipts.py",
    "review/test_dvc_brings.py",
    "review/test_frozen.py",
    "review/test_get_and_replay.py",
    "review/test_mangled_results.py",
    "review/test_replay_of_programs.py",
    "review/test_sweeps.py",
    "serving/test_check_server.py",
    "serving/test_export_command.py",
    "serving/test_vllm.py",
    "standalone",
    "training/test_families_repeat.py",
)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        scopes = {used[-1].scope for used in item._fixtureinfo.name2fixturedefs.values()}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))  # or each worker makes it
        if any(item.path.is_relative_to(Path(__file__).parent / slow) for slow in SLOW):
            item.add_marker(pytest.mark.slow)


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
