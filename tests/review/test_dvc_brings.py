"""What DVC would bring is what the receipt names, even when the files are absent."""

import random
import shutil

import pytest
from dvc.repo import Repo

from harness.project.dvc_yaml import Declaration, Project
from harness.receipts.dvc_hashes import Tracking
from tests.toy.project import ADAPTER, WEIGHTS, build_job

AS_IN_CI = ("--allow-missing", "--allow-stale")


def refusals(project):
    findings = project.verify(*AS_IN_CI).json["findings"]
    return {(f["kind"], f["name"], f.get("path")) for f in findings if not f.get("allowed")}


@pytest.mark.parametrize("name", [WEIGHTS, f"{ADAPTER}/added"])
def test_an_output_swapped_by_dvc_commit_fails_in_a_clone_and_with_the_file_back(
    toy, tmp_path, name
):
    assert refusals(toy.clone(tmp_path / "before")) == set()
    shutil.copytree(toy / ADAPTER, tmp_path / "adapter")
    toy.write(name, "another")
    toy.dvc("commit", "-f")
    toy.commit()
    assert refusals(toy.clone(tmp_path / "after")) == {("lock", "dvc.lock", ADAPTER)}
    shutil.rmtree(toy / ADAPTER)
    shutil.copytree(tmp_path / "adapter", toy / ADAPTER)
    assert refusals(toy) == {("lock", "dvc.lock", ADAPTER)}


def test_a_folder_of_the_project_next_door_has_the_hash_that_it_has_there(toy, tmp_path):
    here, there = (Tracking(Project(x.root)) for x in (toy.copy(tmp_path / "beside"), toy))
    assert here.hash_of(f"../{toy.root.name}/{ADAPTER}") == there.hash_of(ADAPTER)


@pytest.fixture
def repository(bare):
    bare.git("init", "-q")
    bare.dvc("init", "-q")
    bare.write("data/rows", "1")
    bare.write("data/other", "2")
    return bare


@pytest.mark.parametrize("tracked", ["data", "data/rows"])
def test_an_input_swapped_by_dvc_add_fails_in_a_clone(repository, tmp_path, tracked):
    repository.dvc("add", tracked)
    repository.harness("run", "--input", tracked, "--", "true")
    repository.commit()
    assert refusals(repository.clone(tmp_path / "before")) == set()
    repository.write("data/rows", "3")
    repository.dvc("add", tracked)
    repository.commit()
    assert refusals(repository.clone(tmp_path / "after")) == {("lock", f"{tracked}.dvc", tracked)}


def test_a_file_in_a_tracked_folder_is_looked_up_in_its_listing(repository, tmp_path):
    repository.dvc("add", "data")
    repository.harness("run", "--input", "data/rows", "--", "true")
    for name, expected in (("other", set()), ("rows", {("lock", "data.dvc", "data/rows")})):
        repository.write(f"data/{name}", "3")
        repository.dvc("add", "data")
        (repository / "data/rows").rename(tmp_path / "rows")
        assert refusals(repository) == expected
        (tmp_path / "rows").rename(repository / "data/rows")
    repository.commit()
    unchecked = repository.clone(tmp_path / "clone").verify(*AS_IN_CI)
    assert unchecked.only("lock-unchecked", "remarks")["path"] == "data/rows"


def test_an_output_that_is_added_to_dvc_later_is_held_to_its_receipt(repository, tmp_path):
    repository.harness("run", "--output", "copy", "--", "cp", "-r", "data", "copy")
    for text, expected in (("1", set()), ("3", {("lock", "copy.dvc", "copy")})):
        repository.write("copy/rows", text)
        repository.dvc("add", "copy")
        repository.commit()
        assert refusals(repository.clone(tmp_path / text)) == expected


def test_inputs_that_params_name_are_checked_got_and_replayed_from_a_remote(isolated, tmp_path):
    job = build_job(tmp_path)
    job.write(".gitignore", "/artifacts/probe/\n")
    job.git("rm", "-rq", "--cached", "base")
    job.git("commit", "-qm", "Give the base to DVC")
    job.dvc("add", "base", "rows/train.csv", "rows/test.csv")
    job.dvc("remote", "add", "-d", "store", tmp_path / "store")
    job.dvc("repro", "-f")
    job.commit()
    job.dvc("push")
    clone, inputs = job.clone(tmp_path / "clone"), job.receipt("train").inputs.artifacts
    assert refusals(clone) == set()
    rows = job.receipt("data").inputs.artifacts["data.train"]["sha256"]
    for digest, name, file in (
        (rows, "rows/train.csv", ""),
        (inputs["model.base"]["weights"], "base", "model.safetensors"),
    ):
        assert clone.harness("get", digest[:8], "-o", tmp_path / digest).code == 0
        assert (tmp_path / digest / file).read_bytes() == (job / name / file).read_bytes()
    assert "train" in clone.harness("replay", "train", "--json").json["same"]
    job.write("rows/train.csv", "1\n")
    job.dvc("add", "rows/train.csv")
    job.commit()
    assert refusals(job.clone(tmp_path / "later")) == {
        ("lock", "rows/train.csv.dvc", "rows/train.csv")
    }


def test_a_file_that_dvc_ignores_is_in_no_receipt_and_is_no_alarm(toy):
    toy.write(".dvcignore", "__pycache__\n*.bak\n")
    toy.write("code/lib/kernel.bak", "")
    assert "leaves out 'code/lib/kernel.bak'" in toy.dvc("repro", "-f").err
    (toy / "code/lib/kernel.bak").rename(toy / ADAPTER / "other.bak")
    assert toy.verify().found() == set()
    toy.write(".dvcignore", "__pycache__\n")
    assert toy.verify().found() == {("artifact", f"{ADAPTER}/other.bak")}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(6))
def test_a_folder_has_the_files_and_the_hash_that_dvc_gives_it(bare, seed):
    draw, names = random.Random(seed), ["a", "b", "a.b", "é", "__pycache__"]
    for _ in range(40):
        parts = [*draw.choices(names, k=draw.randrange(3)), draw.choice(["x.swp", "y", "a-b"])]
        bare.write("/".join(["in/top", *parts]), str(draw.random()))
    rules = ["*.swp", "!x.swp", "a/", "/top/a", "!a", "b/y", "**/b/*", "y/", "a*", "!*/", "# y"]
    for folder in (".", "in"):
        bare.write(f"{folder}/.dvcignore", "\n".join(draw.sample(rules, 3)))
    bare.write("in/top/kept", "")
    (bare / "in/top/link").symlink_to("b")
    with Repo.init(str(bare.root), no_scm=True) as repo:
        theirs = set(repo.dvcignore.find(repo.fs, str(bare / "in/top")))
        (stage,) = repo.add(str(bare / "in/top"), no_commit=True)
    files = Project(bare.root).input_files(Declaration("job", deps=("in/top",), address="job"))
    # Unlike DVC, a receipt follows a link to a folder, and never has bytecode.
    ours = {str(bare / name) for name in files if "/link/" not in name}
    assert ours == {name for name in theirs if "__pycache__" not in name}
    assert Tracking(Project(bare.root)).hash_of("in/top") == stage.outs[0].hash_info.value
