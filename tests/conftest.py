"""Scratch projects for the tests of recording and review."""

import os
import sys
from pathlib import Path

import pytest

from tests.toy.project import Scratch, build_toy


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
def bare(isolated, tmp_path):
    """An empty folder: no git, no DVC."""
    return Scratch(tmp_path / "bare")
