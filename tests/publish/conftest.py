"""A real run, as the last release stored it, and its signed bundle."""

import shutil

import pytest

from tests.publish.bundles import write_keys
from tests.release.surface import restore
from tests.toy.project import Scratch, isolate


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    place = tmp_path_factory.mktemp("published")
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        restore("project", place / "project")
        key, _ = write_keys(place / "owner")
        write_keys(place / "stranger")
        # The stored run lacks its largest outputs, none of which a bundle holds.
        flags = "--allow-missing", "--key", key, "-o", place / "bundle"
        done = Scratch(place / "project").harness("bundle", *flags)
        assert done.code == 0, done.out + done.err
    return place


@pytest.fixture
def here(published, isolated, tmp_path):
    """It has `bundle` and the keys, and no project."""
    leave_out = shutil.ignore_patterns("project")
    return Scratch(shutil.copytree(published, tmp_path / "here", ignore=leave_out))


@pytest.fixture
def project(published, here, tmp_path):
    return Scratch(published / "project").copy(tmp_path / "project")
