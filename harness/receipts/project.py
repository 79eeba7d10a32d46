"""A project on disk, and what its dvc.yaml declares for each stage."""

import functools
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from attrs import frozen

from harness.errors import UsageError
from harness.identity.files import list_files
from harness.receipts.params import PARAMS_FILE, read_mapping

PIPELINE_FILE = "dvc.yaml"
RECEIPTS = "receipts"
FINGERPRINTS = "artifacts/probe"

_CODE_SUFFIXES = frozenset(
    {".py", ".pyi", ".pyx", ".ipynb", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h"}
    | {".hpp", ".rs", ".go", ".js", ".ts", ".r", ".jl", ".lua", ".sql", ".jinja"}
)


def receipt_name(stage: str) -> str:
    return f"{RECEIPTS}/{stage}.json"


def is_code(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _CODE_SUFFIXES


def is_within(name: str, paths: Iterable[str]) -> bool:
    return any(path in (name, ".") or name.startswith(f"{path}/") for path in paths)


@frozen
class Declaration:
    """One stage's deps, params and outs, with paths relative to the project."""

    name: str
    command: tuple[str, ...] = ()
    deps: tuple[str, ...] = ()
    params: tuple[str, ...] = ()
    outs: tuple[str, ...] = ()
    persisted: tuple[str, ...] = ()
    frozen: bool = False

    @property
    def receipt(self) -> str:
        return receipt_name(self.name)

    @property
    def upstream(self) -> list[str]:
        return [PurePosixPath(dep).stem for dep in self.deps if dep.startswith(f"{RECEIPTS}/")]

    @property
    def file_deps(self) -> list[str]:
        """Sources and artifacts. A fingerprint only triggers, so it is neither."""
        return [dep for dep in self.deps if not is_within(dep, (RECEIPTS, FINGERPRINTS))]

    @property
    def file_outs(self) -> list[str]:
        return [out for out in self.outs if out != self.receipt]


@frozen(slots=False)
class Project:
    root: Path

    @classmethod
    def find(cls, start: Path | None = None) -> "Project":
        """From the working directory: DVC_ROOT names the live tree during `dvc exp run --temp`."""
        start = (start or Path.cwd()).resolve()
        for folder in (start, *start.parents):
            if (folder / PIPELINE_FILE).is_file() or any((folder / RECEIPTS).glob("*.json")):
                return cls(folder)
            if (folder / ".git").exists():
                break
        return cls(start)

    @functools.cached_property
    def stages(self) -> dict[str, Declaration]:
        path = self.root / PIPELINE_FILE
        if not path.exists():
            return {}
        pipeline = read_mapping(path)
        try:
            entries = pipeline.get("stages") or {}
            if "${" in str(entries) or any({"foreach", "matrix"} & {*e} for e in entries.values()):
                entries = self._resolve_templates(pipeline)
            return {name: self._declare(name, entry) for name, entry in entries.items()}
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(f"{PIPELINE_FILE} is not a DVC pipeline: {error!r}") from error

    def receipt_path(self, stage: str) -> Path:
        return self.root / receipt_name(stage)

    def relative(self, path: str | Path) -> str:
        """The name of a path that is given relative to the working directory."""
        return Path(os.path.relpath(path, self.root)).as_posix()

    def files_under(self, names: Iterable[str]) -> list[str]:
        """The files that exist at or below these project paths."""
        present = [self.root / name for name in names if os.path.lexists(self.root / name)]
        return sorted({self.relative(file) for path in present for file in list_files(path)})

    def scratch(self) -> Path:
        """A folder for locks, which git ignores."""
        folder = self.root / ".harness"
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
        return folder

    def _resolve_templates(self, pipeline: dict[str, Any]) -> dict[str, Any]:
        # DVC takes half a second to import, so a plain pipeline is read without it.
        from dvc.exceptions import DvcException
        from dvc.parsing import DataResolver
        from dvc.repo import Repo

        try:
            with Repo(str(self.root), uninitialized=True) as repo:
                return DataResolver(repo, str(self.root), pipeline).resolve()["stages"]
        except DvcException as error:
            raise UsageError(f"{PIPELINE_FILE}: {error}") from error

    def _declare(self, name: str, entry: Mapping[str, Any]) -> Declaration:
        def locate(path: str) -> str:
            return posixpath.normpath(posixpath.join(entry.get("wdir", "."), path))

        outs = {
            locate(path): flags or {}
            for kind in ("outs", "metrics", "plots")
            for path, flags in _items(entry.get(kind))
        }
        params: list[str] = []
        for item in entry.get("params") or ():
            for file, keys in ({PARAMS_FILE: [item]} if isinstance(item, str) else item).items():
                prefix = "" if locate(file) == PARAMS_FILE and keys else f"{locate(file)}:"
                params += [prefix + key for key in keys or [""]]
        return Declaration(
            name=name,
            command=(entry["cmd"],) if isinstance(entry["cmd"], str) else tuple(entry["cmd"]),
            deps=tuple(locate(path) for path, _ in _items(entry.get("deps"))),
            params=tuple(params),
            outs=tuple(outs),
            persisted=tuple(path for path, flags in outs.items() if flags.get("persist")),
            frozen=bool(entry.get("frozen")),
        )


def _items(entries: Iterable[Any] | None) -> Iterator[tuple[str, Any]]:
    for entry in entries or ():
        yield from [(entry, None)] if isinstance(entry, str) else entry.items()
