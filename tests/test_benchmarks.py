"""CI runs no benchmark, so it checks at least that each one still finds the names it uses."""

import ast
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").rglob("*.py"))


def missing_imports(source):
    return [
        f"{node.module}.{name.name}"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("harness")
        for name in node.names
        if not hasattr(module := import_module(node.module), name.name)
        and not (hasattr(module, "__path__") and find_spec(f"{node.module}.{name.name}"))
    ]


@pytest.mark.slow
def test_every_name_that_a_benchmark_imports_from_harness_is_there():
    assert missing_imports("from harness.errors import Gone") == ["harness.errors.Gone"]
    assert SCRIPTS
    assert [name for path in SCRIPTS for name in missing_imports(path.read_text())] == []
