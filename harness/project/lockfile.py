"""dvc.lock and .dvc files, which say what `dvc pull` and `dvc checkout` will bring."""

import hashlib
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.errors import UsageError, one_line
from harness.identity.files import read_limited

LOCK_FILE = "dvc.lock"
POINTER_SUFFIX = ".dvc"
_MOST_BRACKETS = 10_000


@frozen
class Tracked:
    """A file or a folder that DVC would bring. Paths are relative to the project."""

    path: str
    md5: str | None
    """None for an entry of DVC 2, which hashed text with other line endings."""
    listed_in: str
    stage: str | None = None
    """The stage of the project's dvc.yaml that makes it."""


@frozen
class Lock:
    """The MD5 of each path, by stage. Paths are as the stage's `wdir` sees them."""

    outs: dict[str, dict[str, str]]
    deps: dict[str, dict[str, str]]

    @classmethod
    def read(cls, folder: Path, name: str = LOCK_FILE) -> "Lock":
        """Empty if the folder has none. An error calls the file `name`."""
        path = folder / LOCK_FILE
        return cls.parse(read_limited(path) if path.exists() else b"", name)

    @classmethod
    def parse(cls, content: bytes, name: str = LOCK_FILE) -> "Lock":
        def hashes(kind: str) -> dict[str, dict[str, str]]:
            return {
                address: {str(item["path"]): str(item.get("md5")) for item in stage.get(kind) or ()}
                for address, stage in (values.get("stages") or {}).items()
            }

        with _loaded(content, name) as values:
            return cls(hashes("outs"), hashes("deps"))

    def has(self, md5: str) -> bool:
        return any(md5 in stage.values() for stage in (*self.outs.values(), *self.deps.values()))

    def holding(self, name: str) -> Iterator[tuple[str, str]]:
        """The MD5 of each entry that may be the file or a folder above it, and the path within."""
        for entries in (*self.outs.values(), *self.deps.values()):
            for path, md5 in entries.items():
                tail = "/".join(part for part in path.split("/") if part not in (".", ".."))
                _, found, within = f"/{name}/".partition(f"/{tail}/")
                if found:
                    yield md5, within.rstrip("/")


def parse_pointer(content: bytes, name: str) -> list[Tracked]:
    """What a file that `dvc add` or `dvc import` wrote points to."""
    with _loaded(content, name) as values:
        folder = posixpath.join(posixpath.dirname(name), values.get("wdir", "."))
        return [
            Tracked(
                posixpath.normpath(posixpath.join(folder, out["path"])),
                out.get("md5") if out.get("hash") == "md5" else None,
                name,
            )
            for out in values.get("outs") or ()
        ]


def with_parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(len(parts), 0, -1)]


def md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


@contextmanager
def _loaded(content: bytes, name: str) -> Iterator[Any]:
    import yaml  # type: ignore[import-untyped]

    # The C reader recurses, and would crash on nesting that no lock has.
    if content.count(b"[") + content.count(b"{") + content.count(b"- - ") > _MOST_BRACKETS:
        raise UsageError(f"{name} is not as DVC writes it: it has too many brackets")
    # Only text is wanted, so YAML's version does not matter, and this reader is far faster.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        yield yaml.load(content, loader) or {}
    except yaml.YAMLError as error:
        raise UsageError(f"{name} is not YAML: {one_line(error)}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"{name} is not as DVC writes it: {error!r}") from error
