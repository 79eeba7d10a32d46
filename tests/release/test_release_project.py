"""A project from the release's `harness init` runs unedited, under real DVC."""

import json
import re
import shutil

import pytest

from harness.errors import HarnessError
from harness.pipeline import probe
from harness.project.dvc_yaml import Project
from harness.project.layout import CURVE, SNAPSHOTS
from harness.project.params import flatten
from harness.recording.upstream import require_frozen_to_hold
from tests.release.surface import STAGES, STORED
from tests.toy.project import Scratch, isolate

pytestmark = pytest.mark.xdist_group("release")


@pytest.fixture(scope="module")
def rerun(restored, tmp_path_factory):
    """The project, and what its run printed. The release's killed run has left a checkpoint."""
    place = tmp_path_factory.mktemp("rerun")
    project = Scratch(restored / "project").copy(place / "project")
    volume = shutil.copytree(STORED / "checkpoints", place / "volume")
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.getbasetemp())
        # One gate worker, as each costs its imports.
        ran, done = project.repro(HARNESS_CHECKPOINTS=str(volume), LOKY_MAX_CPU_COUNT="1")
    assert (done.code, set(ran)) == (0, set(STAGES)), done.out + done.err
    return project, done.out + done.err


def test_it_runs_verifies_and_is_audited_with_no_file_of_its_own_changed(rerun, isolated):
    project, _ = rerun
    assert project.git("status", "--porcelain", "dvc.yaml", "params.yaml", "stages") == ""
    verified = project.verify()
    assert (verified.code, verified.found()) == (0, set())
    audited = project.harness("audit", "receipts/evaluate.json", "--json")
    [trace] = audited.json["traces"]
    assert (audited.code, trace["gated"]) == (0, True)
    assert trace["adapter"] == project.receipt("train").results["adapter"]


@pytest.mark.parametrize("stage", STAGES[1:])
def test_every_param_has_the_value_that_it_had_and_every_result_its_key(rerun, stage):
    project, _ = rerun
    then, now = (
        json.loads((root / f"receipts/{stage}.json").read_text())["predicate"]
        for root in (STORED / "project", project.root)
    )
    was, config = (flatten(receipt["inputs"]["config"]) for receipt in (then, now))
    moved = {key: (value, config[key]) for key, value in was.items() if config[key] != value}
    # A wrong answer is now decoded to its end, which changes no score.
    assert moved == ({"evaluate.extra_tokens": (8, None)} if stage == "evaluate" else {})
    assert then["results"].keys() <= now["results"].keys()


def test_the_rows_and_the_losses_are_the_releases(rerun):
    def losses(root):
        rows = (root / "artifacts/train/steps.csv").read_text().splitlines()
        column = rows[0].split(",").index("loss")
        return [float(row.split(",")[column]) for row in rows[1:]]

    project, _ = rerun
    for path in (STORED / "project/artifacts/data").iterdir():
        assert (project / "artifacts/data" / path.name).read_bytes() == path.read_bytes()
    # The same bits are promised only on one runtime.
    assert losses(project.root) == pytest.approx(losses(STORED / "project"), rel=1e-3)


def test_it_says_why_it_does_not_resume_the_releases_checkpoint_and_keeps_it(rerun):
    project, printed = rerun
    [folder] = (STORED / "checkpoints").iterdir()
    said = rf"starting at step 1: the checkpoints in \S+/{folder.name} are for another harness\."
    assert re.search(said, printed), printed
    assert (project.root.parent / "volume" / folder.name / "step-000000004.safetensors").exists()


def test_the_params_that_init_wrote_pass_the_probe(released):
    shutil.copy(STORED / "first-params.yaml", released / "params.yaml")
    assert released.call("python", "-m", "stages.probe").code == 0


@pytest.mark.parametrize(
    "setting",
    ["targets: [q_proj]", "weight_decay: 0.1", "max_grad_norm: null", "validate_every: 2"],
)
def test_a_setting_that_its_pipeline_cannot_carry_is_refused_until_the_upgrade(
    released, monkeypatch, capsys, setting
):
    monkeypatch.chdir(released.root)
    released.edit("params.yaml", "  rank: 2\n", f"  rank: 2\n  {setting}\n")
    with pytest.raises(SystemExit, match="2"):
        probe.main()
    said = rf"train.{setting.partition(':')[0]} is set, .*run `harness init --upgrade`"
    assert re.search(said, capsys.readouterr().err)
    assert released.harness("init", "--upgrade").code == 0
    probe.main()


def test_a_setting_that_it_can_carry_is_not_refused_and_no_new_file_is_written(
    released, monkeypatch
):
    monkeypatch.chdir(released.root)
    more = "  rank: 2\n  max_grad_norm: 0.5\n  schedule: cosine\n  targets: all-linear\n"
    released.edit("params.yaml", "  rank: 2\n", more)
    probe.main()
    assert {*Project(released.root).files_under(["artifacts/probe"])} == {
        *Project(released.root).stages["probe"].outs
    }


def test_a_training_that_is_frozen_only_after_the_upgrade_is_told_what_to_take_out(released):
    for command in (["init", "--upgrade"], ["keep"]):
        assert released.harness(*command).code == 0
    released.freeze("train")
    for out, flags in ((SNAPSHOTS, ""), (CURVE, ": {cache: false}")):
        with pytest.raises(HarnessError, match=f"no record of {out}.* take that out of its outs"):
            require_frozen_to_hold(Project(released.root))
        released.edit("dvc.yaml", f"      - {out}{flags}\n", "")
    require_frozen_to_hold(Project(released.root))


def test_an_upgrade_with_a_frozen_adapter_keeps_it_and_the_rows_of_a_users_stage(
    rerun, isolated, tmp_path
):
    project = rerun[0].copy(tmp_path / "project")
    mine = "  mine:\n    cmd: cp artifacts/data/test.jsonl mine.txt\n"
    mine += "    deps: [artifacts/data/test.jsonl, receipts/data.json]\n    outs: [mine.txt]\n"
    project.edit("dvc.yaml", "  build:\n", f"{mine}\n  build:\n")
    assert project.harness("keep").code == 0
    project.freeze("train")
    remarks = project.harness("init", "--upgrade", "--json").json["remarks"]
    assert {each["stage"]: each["name"] for each in remarks} == {
        "train": "frozen",
        "mine": "reader",
    }

    ran, done = project.repro("mine")

    assert (ran, done.code, "WARNING" in done.err) == (
        ["probe", "data", "held_out", "mine"],
        0,
        False,
    )
    for path in (STORED / "project/artifacts/data").iterdir():
        assert (project / "artifacts/data" / path.name).read_bytes() == path.read_bytes()
    assert (project / "mine.txt").read_bytes() == (
        project / "artifacts/data/test.jsonl"
    ).read_bytes()
    outdated = {finding["stage"] for finding in project.verify().json["findings"]}
    assert outdated == {"parity", "repeat", "evaluate"}
