"""The selections of params, held to the typed sections that they stand for."""

import json
from itertools import product

import pytest
from attrs import asdict

from harness.config.structuring import structure
from harness.project.dvc_yaml import Declaration
from harness.project.params import nest
from harness.project.used_params import A_FILE, SELECTION, TRAIN_DATA, used_params
from harness.training.config import GatedTraining, Train

GATES = "artifacts/probe/gates.json"


@pytest.fixture
def used(tmp_path):
    def used(file, listed=(), **sections):
        (tmp_path / "params.yaml").write_text(json.dumps(sections))
        return used_params(tmp_path, Declaration("stage", deps=(file,), params=listed))

    return used


def each(**options):
    """Every mix of the values, each key also left out."""
    for values in product(*([..., *values] for values in options.values())):
        yield {key: value for key, value in zip(options, values, strict=True) if value is not ...}


def test_the_gates_get_what_training_asks_of_them(used):
    targets = [None, "all-linear", ["All-Linear"], "q_proj", ["v_proj", "q_proj"]]
    for train in each(
        targets=targets,
        rslora=[True],
        weight_decay=[0, 0.1],
        max_grad_norm=[None, 2],
        graphs=[True],
    ):
        train |= {"precision": "bf16", "delta": "fused"}
        selected = nest(used(GATES, train=train))["train"]
        assert selected.keys() | {"graphs"} == asdict(GatedTraining()).keys()
        assert structure(selected, GatedTraining) == structure(train, Train).gated


def test_the_validation_file_is_used_just_when_it_chooses(used):
    for train in each(select=["last", "best"], patience=[None, 2]):
        chooses = structure(train | {"validate_every": 1}, Train).is_chosen_on_validation
        selected = used(SELECTION, train=train, data={"validation": "dev.csv"})
        assert selected == ({"data.validation": "dev.csv"} if chooses else {})


def test_a_share_decides_the_training_rows_and_a_held_out_file_does_not(used):
    shares = {"train": "a.csv", "test": 0.1, "validation": 0.2, "a_later_key": 1}
    assert nest(used(TRAIN_DATA, data=shares)) == {"data": shares}
    for data in each(test=["b.csv", "c/*.csv"], validation=[None, "d.csv"]):
        selected = used(TRAIN_DATA, data={"train": "a.csv", "test": "e.csv"} | data)
        assert selected == {"data.train": "a.csv", "data.test": A_FILE}


def test_a_section_that_is_listed_as_well_stays_as_written(used):
    data = {"train": "a.csv", "test": "b.csv"}
    assert used(TRAIN_DATA, ("data",), data=data) == {"data": data}


@pytest.mark.parametrize("train", [3, None, [], {"targets": {"a": 1}}, {"targets": [1, None]}])
def test_a_section_that_the_probe_would_refuse_does_not_break_a_review(used, train):
    assert used(GATES, train=train, data=train)["train.clips"] is True
