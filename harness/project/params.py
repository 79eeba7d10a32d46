"""Params as DVC reads them: YAML 1.2, selected by the keys that a stage declares."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harness.errors import UsageError, one_line
from harness.identity.files import read_limited
from harness.identity.strict_json import MAX_DEPTH, load_object

PARAMS_FILE = "params.yaml"


def read_mapping(path: Path) -> dict[str, Any]:
    """A YAML, JSON or TOML file that holds keys."""
    return copy.deepcopy(parse_mapping(read_limited(path), path.name))


@functools.lru_cache(maxsize=16)
def parse_mapping(content: bytes, name: str) -> dict[str, Any]:
    """Callers share the result, so none may change it."""
    # Imported here because most audits read no params.
    import tomllib

    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    from harness.project.bounded_yaml import load_yaml

    if name.lower().endswith(".json"):  # DVC takes a suffix in either case
        return load_object(content, name)
    if name.lower().endswith(".py"):
        raise UsageError(f"{name}: params in Python are not read; list the file under deps")
    try:
        if name.lower().endswith(".toml"):
            values = tomllib.loads(content.decode("utf-8-sig"))
            load_object(json.dumps(values, default=str).encode(), name)  # for its limit on depth
        else:
            values = load_yaml(content)
        json.dumps(values, default=str, skipkeys=True)  # refuses an alias that contains itself
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise UsageError(f"{name}, line {mark.line + 1}: {one_line(error.problem)}") from error
    except RecursionError as error:
        raise UsageError(f"{name} is nested more than {MAX_DEPTH} levels deep") from error
    except (YAMLError, ValueError, TypeError, LookupError) as error:  # as for `!!bool maybe`
        raise UsageError(f"cannot read {name}: {one_line(error)}") from error
    if not isinstance(values, dict | None):
        raise UsageError(f"{name} must hold keys and values")
    return values or {}


def select_params(root: Path, names: Iterable[str]) -> dict[str, Any]:
    """The value of each name that is present.

    A name is a dotted key of params.yaml, `FILE:KEY` for another file, or `FILE:` for all of one.
    """
    files: dict[str, dict[str, Any]] = {}
    selected = {}
    for name in names:
        file, _, key = name.rpartition(":")
        file = file or PARAMS_FILE
        if file not in files:
            files[file] = read_mapping(root / file) if (root / file).exists() else {}
        with contextlib.suppress(LookupError):
            selected[name] = _look_up(files[file], key)
    return selected


def nest(params: Mapping[str, Any]) -> dict[str, Any]:
    """Selected params in the shape of their files, ready to be typed."""
    nested: dict[str, Any] = {}
    for name, value in params.items():
        key = name.rpartition(":")[2]
        if not key:
            nested |= value
            continue
        *sections, last = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[last] = value
    return nested


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested sections as `{dotted key: value}`."""
    flat: dict[str, Any] = {}

    def add(name: str, item: Any) -> None:
        if isinstance(item, Mapping) and item:
            joint = "." if name and not name.endswith(":") else ""
            for key, inner in item.items():
                add(f"{name}{joint}{key}", inner)
        elif name:
            flat[name] = item

    add(prefix, value)
    return flat


def flatten_filled(values: Mapping[str, Any]) -> dict[str, Any]:
    """As `flatten`, without the empty sections: in a runtime, one means the same as none."""
    return {name: leaf for name, leaf in flatten(values).items() if leaf != {}}


def _look_up(value: Any, key: str) -> Any:
    for part in key.split(".") if key else ():
        if isinstance(value, list) and part.isdigit():
            value = value[int(part)]
        elif isinstance(value, dict):
            value = value[part]
        else:
            raise KeyError(key)
    return value
