"""`harness init`, from a checkout and from a wheel. The pipeline's tests run what it writes."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from harness.config.structuring import structure
from harness.probe.params import Params
from harness.project.dvc_yaml import Project
from harness.project.params import flatten, read_mapping
from harness.scaffold.create import render_templates
from tests.toy.project import Scratch

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def folder(isolated, tmp_path):
    return Scratch(tmp_path / "my project")


@pytest.fixture
def site(tmp_path):
    """Where a wheel, built from the sdist, lies unpacked."""
    [sdist] = SdistBuilder(str(CHECKOUT)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(sdist, tmp_path / "source")
    [source] = (tmp_path / "source").iterdir()
    [wheel] = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    return tmp_path / "site"


@pytest.mark.slow
def test_a_wheel_starts_a_project_whose_probe_covers_the_installed_harness(site, folder):
    def python(*arguments):
        return folder.call(sys.executable, *arguments, env=os.environ | {"PYTHONPATH": str(site)})

    def probe():
        python("-m", "stages.probe")
        return json.loads((folder / "artifacts/probe/runtime.json").read_text())["packages"]

    report = python("-m", "harness", "init", "--json").json
    assert (report["status"], report["set_up"]) == ("pass", ["git", "DVC"])
    assert {name: (folder / name).read_text() for name in report["written"]} == render_templates()
    before = probe()
    with (site / "harness/evaluation/metrics.py").open("a") as installed:
        installed.write("# patched\n")
    assert [name for name, found in probe().items() if found != before[name]] == ["harness"]


def test_the_pipeline_is_this_repositorys_without_the_deps_on_harness(folder):
    folder.write("dvc.yaml", render_templates()["dvc.yaml"])
    expected = read_mapping(CHECKOUT / "dvc.yaml")
    for stage in expected["stages"].values():
        if "deps" in stage:
            stage["deps"] = [dep for dep in stage["deps"] if Path(dep).parts[0] != "harness"]
    assert read_mapping(folder / "dvc.yaml") == expected
    unwatched = [
        stage.name
        for stage in Project(folder.root).stages.values()
        if "artifacts/probe/runtime.json" not in stage.deps
    ]
    assert unwatched == ["probe"]


def test_the_gpu_preset_keeps_the_comments_and_names_no_plan(folder):
    folder.write("params.yaml", text := render_templates(gpu=True)["params.yaml"])
    written, preset = (
        read_mapping(root / "params.yaml") for root in (folder, CHECKOUT / "examples/gpu")
    )
    preset["kernels"].pop("plan", None)
    preset["kernels"]["check"] = []
    assert flatten(preset).items() <= flatten(written).items()
    params = structure(written, Params)
    assert (params.runtime.device, params.kernels.plan) == ("cuda", None)
    assert text.count("#") >= render_templates()["params.yaml"].count("#") > 0


def test_in_a_subfolder_of_a_repository_nothing_is_overwritten(folder):
    folder.git("init", "-q")
    mine = {"sub/params.yaml": "mine: 1\n", "sub/.gitignore": "__pycache__/\n"}
    for name, text in mine.items():
        folder.write(name, text)
    (folder / "sub/stages").mkdir()
    (folder / "sub/stages/train.py").symlink_to("nowhere")
    first = folder.harness("init", "sub", "--gpu", "--json")
    assert (first.code, first.json["set_up"]) == (0, ["DVC"])
    assert {name for _, name in first.found()} == {"params.yaml", ".gitignore", "stages/train.py"}
    assert "add to .gitignore: /artifacts/probe/" in first.json["next"]
    assert {name: (folder / name).read_text() for name in mine} == mine
    assert (folder / "sub/.dvc").is_dir()
    assert not (folder / "sub/.git").exists()

    again = folder.harness("init", "sub", "--json").json
    assert (again["written"], again["set_up"], again["same"]) == ([], [], first.json["written"])
    assert folder.harness("init", "sub/deeper", "--json").json["set_up"] == []


def test_an_ignored_folder_gets_its_own_repository_which_keeps_line_endings(folder, tmp_path):
    folder.git("init", "-q")
    folder.write(".gitignore", "/runs\n")
    assert folder.harness("init", "runs", "--json").json["set_up"] == ["git", "DVC"]
    project = Scratch(folder / "runs")
    (project / "train.csv").write_bytes(b"text,label\r\n")
    project.commit()
    assert (project.clone(tmp_path / "clone") / "train.csv").read_bytes() == b"text,label\r\n"


def test_a_file_in_the_way_stops_it_before_anything_is_written(folder):
    folder.write("stages", "")
    refused = folder.harness("init")
    assert (refused.code, "stages is in the way" in refused.err) == (2, True)
    assert [path.name for path in folder.root.iterdir()] == ["stages"]
