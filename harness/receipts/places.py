"""Paths in params: where they lead from here, and how a receipt spells them."""

import os
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harness.identity.canonical import digest_value
from harness.receipts.project import is_outside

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
    here, there = start / path, origin / path
    if is_outside(posixpath.normpath(name)) or not here.exists():
        return there
    partly_tracked = here.is_dir() and there.is_dir() and _entries(here) < _entries(there)
    return there if partly_tracked else here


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
    path = posixpath.normpath(value)
    name = posixpath.basename(path)
    if key in roles and (is_outside(path) or path.startswith("~")):
        return f"<outside>/{name}"
    if not _PATH_SHAPE.fullmatch(value):
        return value
    # Nothing but the path tells two such inputs apart, so a digest of it has to stay.
    return f"<outside>/{name}" + ("" if name in roles else f"@{digest_value(value)[:12]}")


def _entries(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()}
