"""Paths in params: where they lead from here, and how a receipt spells them."""

import os
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harness.identity.canonical import digest_value, same_value
from harness.project.dvc_yaml import is_outside

ORIGIN_NOTE = ".git/harness-origin"
"""In a scratch checkout: the top of the repository that it was made from."""

_EXPERIMENTS = "/.dvc/tmp/exps/"
_PATH_SHAPE = re.compile(r"(/[^/\s]+/|~[\w.-]*/|\.\./)[^\n]*")
_TEXT_PARAMS = frozenset(
    f"data.{key}" for key in ("suffix", "text", "labels", "prompt", "completion", "messages")
)


def locate(name: str, start: Path = Path()) -> Path:
    """A scratch checkout has only what git tracks, so it borrows the rest from the live tree."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path raises on an unknown user
    if path.is_absolute() or (origin := origin_of(start)) is None:
        return start / path
    copied, live = start / path, origin / path
    if is_outside(posixpath.normpath(name)) or not copied.exists():
        return live
    partly_tracked = copied.is_dir() and live.is_dir() and _entries(copied) < _entries(live)
    return live if partly_tracked else copied


def origin_of(folder: Path) -> Path | None:
    """The same folder in the live tree, if this one is in an experiment's or a replay's copy."""
    folder = folder.resolve()
    top = git_top(folder)
    if top and (top / ORIGIN_NOTE).is_file():
        return Path(os.fsdecode((top / ORIGIN_NOTE).read_bytes())) / folder.relative_to(top)
    if top and _EXPERIMENTS in top.as_posix() and (live := git_top(top.parent)):
        return live / folder.relative_to(top)
    return None


def git_top(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if (above / ".git").exists()), None)


def portable(values: Mapping[str, Any], roles: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Params or a config, without any path that leaves the project.

    `roles` are the inputs whose content is on record, so that their place does not matter.
    """
    return {key: _portable(value, roles, f"{prefix}{key}") for key, value in values.items()}


def _portable(value: Any, roles: Collection[str], key: str) -> Any:
    if isinstance(value, Mapping):
        return portable(value, roles, key if key.endswith(":") else f"{key}.")
    if isinstance(value, list):
        return [_portable(item, roles, key) for item in value]
    if not isinstance(value, str) or key in _TEXT_PARAMS:
        return value
    if key in roles and _leaves_the_project(value):
        return _by_name(value)
    if not _PATH_SHAPE.fullmatch(value):
        return value
    return _by_name(value) if _name(value) in roles else _by_digest(value)


def stands_for(recorded: Any, written: Any) -> bool:
    if isinstance(recorded, list) and isinstance(written, list):
        return len(recorded) == len(written) and all(map(stands_for, recorded, written))
    if isinstance(recorded, dict) and isinstance(written, dict):
        same_keys = recorded.keys() == written.keys()
        return same_keys and all(stands_for(recorded[key], written[key]) for key in written)
    if isinstance(written, str) and (_leaves_the_project(written) or _PATH_SHAPE.match(written)):
        return recorded in (written, _by_name(written), _by_digest(written))
    return same_value(recorded, written)


def _leaves_the_project(path: str) -> bool:
    return path.startswith("~") or is_outside(posixpath.normpath(path))


def _name(path: str) -> str:
    return posixpath.basename(posixpath.normpath(path))


def _by_name(path: str) -> str:
    return f"<outside>/{_name(path)}"


def _by_digest(path: str) -> str:
    """Where the content is not on record, nothing but the path tells two inputs apart."""
    return f"{_by_name(path)}@{digest_value(path)[:12]}"


def _entries(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()}
