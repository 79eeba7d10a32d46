"""dvc.lock, which says what `dvc pull` and `dvc checkout` will bring."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from attrs import frozen

from harness.errors import UsageError
from harness.identity.files import list_files
from harness.receipts.codec import encode
from harness.receipts.finding import Finding
from harness.receipts.project import Declaration, Project
from harness.receipts.receipt import Receipt

LOCK_FILE = "dvc.lock"
_MOST_BRACKETS = 10_000


@frozen
class Lock:
    """The MD5 of each path, by stage. Paths are as the stage's `wdir` sees them."""

    outs: dict[str, dict[str, str]]
    deps: dict[str, dict[str, str]]

    @classmethod
    def parse(cls, content: bytes) -> "Lock":
        def hashes(kind: str) -> dict[str, dict[str, str]]:
            return {
                name: {str(item["path"]): str(item.get("md5")) for item in stage.get(kind) or ()}
                for name, stage in stages.items()
            }

        # The C reader recurses, and would crash on nesting that no lock has.
        if content.count(b"[") + content.count(b"{") + content.count(b"- - ") > _MOST_BRACKETS:
            raise UsageError(f"{LOCK_FILE} is not as DVC writes it: it has too many brackets")
        # Only text is wanted, so YAML's version does not matter, and this reader is far faster.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        try:
            stages: Any = (yaml.load(content, loader) or {}).get("stages") or {}
            return cls(hashes("outs"), hashes("deps"))
        except yaml.YAMLError as error:
            raise UsageError(f"{LOCK_FILE} is not YAML: {' '.join(str(error).split())}") from error
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(f"{LOCK_FILE} is not as DVC writes it: {error!r}") from error

    def holding(self, name: str) -> Iterator[tuple[str, str]]:
        """The MD5 of each entry that may be the file or a folder above it, and the path within."""
        for entries in (*self.outs.values(), *self.deps.values()):
            for path, md5 in entries.items():
                tail = "/".join(part for part in path.split("/") if part not in (".", ".."))
                _, found, within = f"/{name}/".partition(f"/{tail}/")
                if found:
                    yield md5, within.rstrip("/")


def md5_of(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def check_lock(
    project: Project, lock: Lock, declared: Declaration, receipt: Receipt
) -> Iterator[Finding]:
    """A lock from another run would bring other files than the receipt names."""
    locked = {
        project.relative(project.root / declared.wdir / path): md5
        for path, md5 in lock.outs.get(declared.address, {}).items()
    }
    written = (encode(receipt), project.receipt_path(receipt.stage).read_bytes())
    same_run = locked.get(declared.receipt) in set(map(md5_of, written))
    if not locked or not (same_run or _same_files(project, declared, locked)):
        yield Finding(
            "lock", receipt.stage, LOCK_FILE, md5_of(written[0]), locked.get(declared.receipt)
        )


def _same_files(project: Project, declared: Declaration, locked: dict[str, str]) -> bool:
    paths = {name: project.root / name for name in declared.file_outs}
    return all(
        path.exists() and _dvc_hash(path) == locked.get(name) for name, path in paths.items()
    )


def _dvc_hash(path: Path) -> str:
    if not path.is_dir():
        with path.open("rb") as stream:
            return hashlib.file_digest(
                stream, lambda: hashlib.md5(usedforsecurity=False)
            ).hexdigest()
    listing = [
        {"md5": _dvc_hash(file), "relpath": file.relative_to(path).as_posix()}
        for file in list_files(path)
    ]
    return md5_of(json.dumps(listing).encode()) + ".dir"
