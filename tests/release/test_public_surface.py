"""The release's Python names, commands, flags and JSON keys are all still there. More may be."""

import json
import sys
from importlib.util import find_spec

import attrs
import pytest

import harness
from harness.adapters import InstalledAdapter
from tests.evaluation.bench import torch_settings_kept
from tests.release import surface

RELEASE = json.loads((surface.STORED / "surface.json").read_text())


def cases(names, slow=()):
    return [
        pytest.param(name, marks=[pytest.mark.slow] if name.startswith(slow) else [])
        for name in names
    ]


def add_lm_eval(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, surface.LM_EVAL_SITE])
    assert find_spec("lm_eval"), "run `make test`, which installs lm-eval"


@pytest.mark.parametrize("name", cases(RELEASE["python"], slow=("harness.integrations",)))
def test_a_call_that_worked_still_does(name, monkeypatch):
    if "lm_eval" in name:
        add_lm_eval(monkeypatch)
    then, now = RELEASE["python"][name], surface.parameters(name)
    positional = [each for each in then if not each.startswith("KEYWORD_ONLY")]
    assert now[: len(positional)] == positional
    assert set(then) <= set(now)
    assert [each for each in now if each not in then and "=" not in each] == []


def test_the_errors_and_the_fields_of_an_installed_adapter():
    assert issubclass(harness.GateFailed, harness.HarnessError)
    names = {*dir(InstalledAdapter), *attrs.fields_dict(InstalledAdapter)}
    assert names >= {"digest", "base_weights", "arithmetic", "details", "layers", "heads"}
    assert names >= {"nbytes", "guard"}


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_a_command_has_its_flags_and_their_defaults_and_requires_no_more(command):
    then, now = RELEASE["flags"][command], surface.flags(command)
    assert {flag: now.get(flag) for flag in then} == then
    assert [flag for flag in now.keys() - then.keys() if "required" in now[flag]] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "command", cases(RELEASE["json"], slow=("lm-eval", "check", "evaluate", "replay"))
)
def test_a_command_has_its_exit_code_and_its_json_keys(command, released, monkeypatch, tmp_path):
    if command.startswith("lm-eval"):
        add_lm_eval(monkeypatch)
        monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
        monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
        monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds
    [project] = [project for project, use in surface.USES if use == command]
    with torch_settings_kept():
        now = surface.use(released.root.parent, project, command)
    then = RELEASE["json"][command]
    assert now["exit"] == then["exit"]
    assert set(then["keys"].split()) - set(now["keys"].split()) == set()
