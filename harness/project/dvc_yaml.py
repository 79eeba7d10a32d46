"""A project on disk, and what its dvc.yaml declares for each stage."""

import functools
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from attrs import frozen

from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.files import list_files
from harness.project.dvcignore import DvcIgnore, dvc_root
from harness.project.params import PARAMS_FILE, read_mapping, select_params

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


def is_outside(name: str) -> bool:
    return name == ".." or name.startswith(("/", "../"))


def is_receipt(name: str) -> bool:
    return posixpath.dirname(name) == RECEIPTS and name.endswith(".json")


def _matches(name: str, pattern: str) -> bool:
    """A pattern names a path, or a folder above it, from any depth; `*` also crosses `/`."""
    return fnmatchcase(f"/{name}/", f"*/{pattern.removeprefix('./').strip('/')}/*")


@frozen
class Declaration:
    """One stage's deps, params and outs, with paths relative to the project."""

    name: str
    """That of its receipt."""
    command: tuple[str, ...] = ()
    deps: tuple[str, ...] = ()
    params: tuple[str, ...] = ()
    outs: tuple[str, ...] = ()
    persisted: tuple[str, ...] = ()
    frozen: bool = False
    address: str = ""
    """Its name in dvc.yaml. Empty for a run outside DVC."""
    wdir: str = "."
    uncached: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    """Deps that count as sources whatever their suffix."""
    ignored: tuple[str, ...] = ()
    """Patterns for outputs, such as logs, that the receipt leaves out."""
    ignored_metrics: tuple[str, ...] = ()
    """Patterns for the keys of result files that it leaves out."""
    metrics_patterns: tuple[str, ...] = ()
    """For result files that it claims besides its outs."""
    stdout: str = ""
    """The output that the shell sends its standard output to, outside DVC."""

    @property
    def receipt(self) -> str:
        return receipt_name(self.name)

    @property
    def upstream(self) -> list[str]:
        return [PurePosixPath(dep).stem for dep in self.deps if is_receipt(dep)]

    @property
    def file_deps(self) -> list[str]:
        """Sources and artifacts in the project. A fingerprint only triggers, so it is neither."""
        skipped = (FINGERPRINTS,) if self.address else ()
        return [
            dep
            for dep in self.deps
            if not (is_receipt(dep) or is_outside(dep) or is_within(dep, skipped))
        ]

    @property
    def outside_deps(self) -> dict[str, str]:
        """By role, which is the last part of the path."""
        paths = [dep for dep in self.deps if is_outside(dep)]
        roles = {posixpath.basename(path): path for path in paths}
        if len(roles) < len(set(paths)):
            raise UsageError(f"two deps of {self.name} outside the project have the same name")
        return roles

    @property
    def file_outs(self) -> list[str]:
        return [out for out in self.outs if out != self.receipt]

    def is_source(self, name: str) -> bool:
        return is_code(name) or is_within(name, self.sources)

    def deps_to_add(self, names: Iterable[str]) -> str:
        paths = (posixpath.relpath(f"/{name}", f"/{self.wdir}") for name in sorted(names))
        lines = "".join(f"\n      - {path}" for path in paths)
        return f"In dvc.yaml, add to the deps of {self.name}:{lines}"

    def ignores(self, name: str) -> bool:
        """A pattern that matches a folder above the out, as `runs` does, is for what is in it."""
        out = max((out for out in self.outs if is_within(name, [out])), key=len, default=name)
        above, within = posixpath.dirname(out), name.removeprefix(out)
        return any(
            _matches(within if above and _matches(above, pattern) else name, pattern)
            for pattern in self.ignored
        )

    def describe(self) -> dict[str, Any]:
        """What a receipt keeps. A `cmd` may hold a secret or a path, so it goes in as a digest."""
        described: dict[str, Any] = {"outs": sorted(self.file_outs)}
        if self.ignored:
            described["ignored"] = sorted(self.ignored)
        if self.ignored_metrics:
            described["ignored_metrics"] = sorted(self.ignored_metrics)
        if self.address:
            return described | {"by": PIPELINE_FILE, "cmd": digest_value(self.command)}
        # What `replay` needs, to repeat the command.
        optional = {
            "wdir": self.wdir != "." and self.wdir,
            "metrics": list(self.metrics_patterns),
            "stdout": self.stdout,
        }
        described |= {key: value for key, value in optional.items() if value}
        return described | {"by": "caller", "deps": sorted(self.file_deps)}


@frozen(slots=False)
class Project:
    root: Path

    @classmethod
    def find(cls) -> "Project":
        """From the working directory: DVC_ROOT names the live tree during `dvc exp run --temp`."""
        start = Path.cwd().resolve()
        for folder in (start, *start.parents):
            has_receipts = any((folder / RECEIPTS).glob("*.json"))
            if has_receipts or (folder / PIPELINE_FILE).is_file() or (folder / ".git").exists():
                return cls(folder)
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
            declared = [self._declare(name, entry) for name, entry in entries.items()]
        except (AttributeError, KeyError, TypeError) as error:
            raise UsageError(f"{PIPELINE_FILE} is not a DVC pipeline: {error!r}") from error
        stages = {stage.name: stage for stage in declared}
        if shadowed := [stage for stage in declared if stages[stage.name] is not stage]:
            raise UsageError(f"two stages of {PIPELINE_FILE} would write {shadowed[0].receipt}")
        return stages

    def receipt_path(self, stage: str) -> Path:
        return self.root / receipt_name(stage)

    def receipt_entry(self, declared: Declaration) -> str:
        """The receipt's path as dvc.yaml should spell it, for a whole `foreach` or `matrix`."""
        group, templated, _ = declared.address.partition("@")
        entry = read_mapping(self.root / PIPELINE_FILE)["stages"][group]
        name = declared.name
        if templated and declared.receipt not in declared.outs:
            name = f"{group}@${{{self._template_variable(entry)}}}"
        return Path(os.path.relpath(self.receipt_path(name), self.root / declared.wdir)).as_posix()

    def _template_variable(self, entry: Mapping[str, Any]) -> str:
        items = entry.get("foreach")
        if isinstance(items, str):
            key = items.strip("${} ")
            items = select_params(self.root, [key]).get(key, [])
        if not isinstance(items, list):
            return "key"
        return f"item.{next(iter(items[0]))}" if items and isinstance(items[0], dict) else "item"

    def relative(self, path: str | Path) -> str:
        """The name of a path that is given relative to the working directory."""
        name = Path(os.path.relpath(path, self.root)).as_posix()
        if is_outside(name):  # it may still reach the project through a link, as /tmp on macOS
            real = Path(path).absolute().parent.resolve() / Path(path).name
            if real.is_relative_to(self.root):
                return real.relative_to(self.root).as_posix()
        return name

    def input_files(self, declared: Declaration, known: Collection[str] = ()) -> list[str]:
        """A dep such as `.` holds the run's own outputs and the tools' state: not inputs.

        DVC is not asked about the files that are `known` to count, for it is slow to import.
        """
        own = (*declared.outs, RECEIPTS, ".dvc", ".harness")
        names = [
            name
            for name in self.files_under(declared.file_deps)
            if name in declared.deps or not (is_within(name, own) or "/.git/" in f"/{name}/")
        ]
        return [name for name in names if name in known or not self.skips(declared, name)]

    def output_files(self, declared: Declaration, known: Collection[str] = ()) -> list[str]:
        names = [
            name for name in self.files_under(declared.file_outs) if not declared.ignores(name)
        ]
        return [name for name in names if name in known or not self.skips(declared, name)]

    def skips(self, declared: Declaration, name: str) -> bool:
        """Would DVC neither rerun this stage of dvc.yaml for the file, nor bring the file?"""
        in_a_folder = name not in declared.deps and name not in declared.outs
        return bool(declared.address) and in_a_folder and self.dvcignore.ignores(self.root / name)

    @functools.cached_property
    def dvcignore(self) -> DvcIgnore:
        return DvcIgnore(dvc_root(self.root) or self.root)

    def files_under(self, names: Iterable[str]) -> list[str]:
        """The files that exist at or below these project paths."""
        present = [self.root / name for name in names if os.path.lexists(self.root / name)]
        return sorted({self.relative(file) for path in present for file in list_files(path)})

    def scratch(self) -> Path:
        """A folder for locks, which git ignores."""
        folder = self.root / ".harness"
        folder.mkdir(exist_ok=True)
        ignore = folder / ".gitignore"
        if not ignore.exists() or not ignore.stat().st_size:
            ignore.write_text("*\n")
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
            if "\0" in path:
                raise UsageError(f"{PIPELINE_FILE}: the path {path!r} of {name} has a NUL in it")
            path = posixpath.normpath(posixpath.join(entry.get("wdir", "."), path))
            return self.relative(self.root / path) if is_outside(path) else path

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
        # A `foreach` over a list of mappings has no variable for its stages' names.
        receipts = [PurePosixPath(path).stem for path in outs if is_receipt(path)]
        return Declaration(
            name=receipts[0] if receipts and name not in receipts else name,
            address=name,
            wdir=str(entry.get("wdir", ".")),
            uncached=tuple(path for path, flags in outs.items() if flags.get("cache") is False),
            metrics=tuple(locate(path) for path, _ in _items(entry.get("metrics"))),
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
