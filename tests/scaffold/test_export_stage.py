"""`harness init --export`, and projects from before there was an export."""

import pytest

from harness.errors import UsageError
from harness.export.config import Export
from harness.probe.params import read_params
from harness.project.dvc_yaml import Project
from harness.project.layout import REFERENCE
from tests.toy.project import Scratch

THEIRS = "  ship:\n    cmd: python ship.py\n    params: [export]\n\nplots:\n"


@pytest.fixture
def project(isolated, tmp_path):
    project = Scratch(tmp_path / "project")
    assert project.harness("init").code == 0
    return project


def texts(project):
    return [(project / name).read_text() for name in ("dvc.yaml", "params.yaml")]


def test_it_only_adds_lines_and_only_once(project):
    before = texts(project)
    assert project.harness("init", "--export").code == 0
    after = texts(project)
    for old, new in zip(before, after, strict=True):
        lines = iter(new.splitlines())
        assert old != new
        assert all(line in lines for line in old.splitlines())
    assert read_params(Project(project.root)).export == Export()
    assert project.harness("init", "--export", "--json").json["written"] == []
    assert project.harness("init", "--upgrade", "--dry-run").code == 0
    assert project.harness("init", "new", "--export").code == 0
    assert texts(project) == after == texts(Scratch(project / "new"))


def test_an_older_project_is_sent_to_the_upgrade(project):
    project.edit("dvc.yaml", f"      - {REFERENCE}\n", "")
    assert "harness init --upgrade" in project.harness("init", "--export").err
    assert project.harness("init", "--upgrade").code == 0
    assert project.harness("init", "--export").code == 0


def test_a_section_named_export_stays_the_users_own_if_a_stage_of_theirs_reads_it(project):
    project.write("params.yaml", texts(project)[1] + "export:\n  bucket: models\n")
    with pytest.raises(UsageError, match=r"export\.bucket"):
        read_params(Project(project.root))
    project.edit(
        "dvc.yaml", "plots:\n  - artifacts/train/steps", THEIRS + "  - artifacts/train/steps"
    )
    before = texts(project)
    assert read_params(Project(project.root)).export == Export()
    assert "rename that section" in project.harness("init", "--export").err
    assert texts(project) == before
