"""The figures in a program's own result files. Whatever is not taken as one is listed."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from attrs import define, field

from harness.errors import UsageError
from harness.identity.canonical import digest_value, jsonable
from harness.identity.files import read_limited
from harness.identity.strict_json import load_object
from harness.project.dvc_yaml import Project
from harness.project.params import read_mapping

_SUFFIXES = (".json", ".yaml", ".yml", ".toml")

_LONGEST_LIST = 100
_TIMESTAMP = re.compile(r"\d{4}-?\d\d-?\d\d([T_ -]?[\d:.-]*\d)?|\d{10,}(\.\d+)?")
_NUMBER_AS_TEXT = re.compile(r"\s*[-+]?(\d*[.,]?\d+(e[-+]?\d+)?\s*(%|[%±/+(\s].*)?|nan|inf)", re.I)
_TIMING_KEY = re.compile(
    # transformers' Trainer, then Weights & Biases, then MTEB
    r"(^|\.)((train|eval|test|predict)[_/](\w+_)?(runtime|(samples|steps|tokens)_per_second"
    r"|model_preparation_time|jit_compilation_time)|_runtime|_timestamp|_wandb\.runtime"
    r"|evaluation_time)$"
)
_LM_EVAL_TIMING = ("date", "start_time", "end_time", "total_evaluation_time_seconds")
_LM_EVAL_SETTINGS = ("config", "configs", "versions", "n-shot", "higher_is_better")


def read_figures(
    project: Project, names: Sequence[str], ignored: Sequence[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """By dotted key, which starts with its file's name if there are several; and the keys left out.

    `ignored` are keys, or patterns for them, that the user leaves out.
    """
    figures: dict[str, Any] = {}
    left_out: list[str] = []
    prefixes = [f"{without_timestamp(name)}:" if len(names) > 1 else "" for name in sorted(names)]
    for name, prefix in zip(sorted(names), prefixes, strict=True):
        require_readable(name)
        if prefixes.count(prefix) > 1:
            raise UsageError(f"{name} and another metrics file differ only in their timestamps")
        reading = Figures(prefix, ignored)
        found = reading.of_file(_read(project.root / name))
        if not found:
            raise UsageError(f"the metrics file {name} holds no number")
        figures |= found
        left_out += reading.left_out
    return figures, left_out


def require_readable(name: str) -> None:
    if not name.endswith(_SUFFIXES):
        raise UsageError(f"the metrics file {name} is not JSON, YAML or TOML: name it as an output")


def without_timestamp(name: str) -> str:
    return _TIMESTAMP.sub("*", name)


@define
class Figures:
    """Numbers, booleans, and text that reads as a number, in sections and lists."""

    prefix: str = ""
    ignored: Sequence[str] = ()
    left_out: dict[str, None] = field(factory=dict)
    """An ordered set. A list's items go by `*`, so that a thousand steps are named once."""

    def of_file(self, values: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(scores := values.get("results"), dict):
            return self.of(values)
        # lm-evaluation-harness's layout: its scores go by their own keys.
        skipped = [*_LM_EVAL_TIMING, *(_LM_EVAL_SETTINGS if "n-shot" in values else ())]
        self.left_out |= dict.fromkeys(self.prefix + key for key in skipped if key in values)
        return self.of(scores, {k: v for k, v in values.items() if k not in ("results", *skipped)})

    def of(self, *sections: dict[str, Any]) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for key, value in (item for one in sections for item in self._walk(one, "", "")):
            while self.prefix + key in figures:  # as `{"a.b": 1, "a": {"b": 2}}` gives
                key += "'"
            figures[self.prefix + key] = value
        return figures

    def _walk(self, value: Any, key: str, general: str) -> Iterator[tuple[str, Any]]:
        if key and any(fnmatchcase(general, pattern) for pattern in self.ignored):
            self.left_out[self.prefix + general] = None
        elif isinstance(value, dict):
            for name, item in value.items():
                yield from self._walk(item, _join(key, name), _join(general, name))
        elif isinstance(value, list):
            items = [
                figure
                for index, item in enumerate(value)
                for figure in self._walk(item, _join(key, index), _join(general, "*"))
            ]
            if len(items) > _LONGEST_LIST:
                items = [(key or "*", f"{len(items):,} figures, digest {digest_value(items)}")]
            yield from items
        elif _is_figure(value) and not _TIMING_KEY.search(key):
            yield key, jsonable(value)
        elif value is not None:
            self.left_out[self.prefix + general] = None


def _read(path: Path) -> dict[str, Any]:
    """A JSON list goes under the empty key, so that its items go by their numbers."""
    if path.suffix == ".json":
        return load_object(read_limited(path), path.name, list_key="")
    return read_mapping(path)


def _is_figure(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_NUMBER_AS_TEXT.fullmatch(value)) and not _TIMESTAMP.fullmatch(value)
    return isinstance(value, int | float)


def _join(key: str, part: object) -> str:
    return f"{key}.{part}" if key else str(part)
