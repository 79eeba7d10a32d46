"""The numbers in a program's own result files, without the clock."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.identity.canonical import jsonable
from harness.receipts.params import flatten, read_mapping
from harness.receipts.project import Project

_OF_THE_CLOCK = re.compile(
    r"(^|[^a-z])(date|datetime|time|timestamp|runtime|walltime|duration|elapsed|seconds?|secs?"
    r"|created|started|finished|pid)($|[^a-z])",
    re.IGNORECASE,
)
_TIMESTAMP = re.compile(r"\d{4}-?\d\d-?\d\d([T_ -]?[\d:.-]*\d)?|\d{10,}(\.\d+)?")
SUFFIXES = (".json", ".yaml", ".yml", ".toml")


def read_reported(project: Project, names: Sequence[str]) -> dict[str, Any]:
    """`{dotted key: number}`. With several files, each key starts with its file's name."""
    numbers: dict[str, Any] = {}
    for name in sorted(names):
        prefix = f"{without_timestamp(name)}:" if len(names) > 1 else ""
        found = {prefix + key: value for key, value in _numbers(project.root / name).items()}
        if not found:
            raise UsageError(f"the metrics file {name} holds no number")
        if not numbers.keys().isdisjoint(found):
            raise UsageError(f"{name} and another metrics file differ only in their timestamps")
        numbers |= found
    return numbers


def without_timestamp(name: str) -> str:
    return _TIMESTAMP.sub("*", name)


def _numbers(path: Path) -> dict[str, Any]:
    if path.suffix not in SUFFIXES:
        raise UsageError(f"the metrics file {path.name} is not JSON, YAML or TOML")
    values = read_mapping(path)
    # lm-evaluation-harness puts its scores under `results`, beside its settings. Their keys are
    # task names, of which some speak of dates and times.
    scored = isinstance(values.get("results"), dict)
    return {
        key: jsonable(value)
        for key, value in flatten(values["results"] if scored else values).items()
        if type(value) in (int, float)
        and not _OF_THE_CLOCK.search(key.rpartition(".")[2] if scored else key)
    }
