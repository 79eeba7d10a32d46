import shutil

import pytest

from tests.toy.project import Scratch, build_job, isolate


@pytest.fixture(scope="session")
def job_template(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        return build_job(tmp_path_factory.mktemp("job"))


@pytest.fixture
def job(job_template, isolated, tmp_path):
    shutil.copytree(job_template.root.parent, tmp_path / "work", symlinks=True)
    return Scratch(tmp_path / "work/job")
