"""The rules of docs/architecture.md that neither ruff nor import-linter can check."""

import ast
import re
from pathlib import Path
from typing import get_args

import pytest

from harness.config.data import Task
from harness.config.kernels import Kernel
from harness.config.model import Preset
from harness.evaluation.scorers import SCORERS
from harness.gates.kernels import KERNEL_GATES
from harness.models.families import PRESETS
from harness.tasks import TASKS

PACKAGE = Path(__file__).parents[1] / "harness"
# The probe refuses a param that is for another task, before any task's code is loaded.
PARAMS = ("config/data.py", "evaluation/config.py")


def branches_on(names, source):
    """The comparisons, `startswith` calls and `match` cases that hold one of these names."""
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Compare | ast.MatchValue)
        or (isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith")
        if any(
            isinstance(part, ast.Constant) and re.fullmatch(names, str(part.value), re.I)
            for part in ast.walk(node)
        )
    ]


@pytest.mark.parametrize(
    ("names", "homes", "control"),
    [
        ("qwen.*|llama.*", ["models/families"], "kind.startswith('Qwen3_5')"),
        ("|".join(TASKS), ["tasks", "evaluation/scorers", *PARAMS], "task == 'generate'"),
    ],
)
def test_only_its_own_module_asks_for_a_family_or_a_task(names, homes, control):
    assert branches_on(names, control)
    found = {
        str(file.relative_to(PACKAGE)): branches
        for file in PACKAGE.rglob("*.py")
        if not any(file.is_relative_to(PACKAGE / home) for home in homes)
        and (branches := branches_on(names, file.read_text()))
    }
    assert found == {}


def test_the_params_allow_just_what_is_registered():
    assert set(get_args(Task)) == TASKS.keys() == SCORERS.keys()
    assert set(get_args(Kernel)) == KERNEL_GATES.keys()
    assert set(get_args(Preset)) == PRESETS.keys()
