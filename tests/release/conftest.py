"""The release's projects, restored once."""

import shutil

import pytest

from tests.release.surface import restore
from tests.toy.project import Scratch, isolate


@pytest.fixture(scope="session")
def restored(tmp_path_factory):
    place = tmp_path_factory.mktemp("release")
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        for name in ("project", "programs"):
            restore(name, place / name)
    return place


@pytest.fixture
def released(restored, isolated, tmp_path):
    """The project from the release's `harness init`, after its run. `programs` lies beside it."""
    return Scratch(shutil.copytree(restored, tmp_path / "release") / "project")
