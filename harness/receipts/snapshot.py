"""A run's files, before and after the work."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.errors import HarnessError, UsageError
from harness.identity.artifacts import identify_cached
from harness.identity.cache import stamp_files
from harness.identity.files import digest_file, list_files
from harness.receipts.finding import differences
from harness.receipts.named import identify_named, named_files
from harness.receipts.project import RECEIPTS, Declaration, Project, is_outside, is_within, matches
from harness.receipts.receipt import Digests


@frozen
class Snapshot:
    sources: dict[str, str]
    artifacts: dict[str, dict[str, Any]]
    stamps: dict[str, str]
    """They see an edit that was undone again, which the work may have read."""

    def changed_in(self, later: "Snapshot") -> set[str]:
        return {
            finding.name
            for part in ("sources", "artifacts", "stamps")
            for finding in differences("", "", getattr(self, part), getattr(later, part))
        }


def require_paths(project: Project, declared: Declaration, outside: Mapping[str, Path]) -> None:
    for dep in declared.file_deps:
        if dep == RECEIPTS:
            raise UsageError(
                f"{RECEIPTS}/ cannot be an input as a whole: name each receipt to cite"
            )
        if not os.path.lexists(project.root / dep):
            raise UsageError(f"the input {dep} does not exist on this disk")
    for role, path in outside.items():
        if not os.path.lexists(path):
            raise UsageError(f"the input {path} ({role}) does not exist")
    for out in declared.file_outs:
        if is_outside(out):
            raise UsageError(f"the output {out} is outside the project")
        if is_within(declared.receipt, [out]):
            raise UsageError(f"the output {out} would hold its own receipt: name a narrower one")
        if read := [dep for dep in declared.file_deps if is_within(dep, [out])]:
            raise UsageError(f"{read[0]} is both an input and an output")


def take_snapshot(project: Project, declared: Declaration, outside: Mapping[str, Path]) -> Snapshot:
    paths = {name: project.root / name for name in project.input_files(declared)}
    if both := sorted(paths.keys() & outside.keys()):
        raise UsageError(f"{both[0]} names both an input in the project and one outside it")
    stamps = {name: _stamp(path) for name, path in paths.items()}
    stamps |= {
        role: stamp_files(map(str, named_files(role, path)))[0] for role, path in outside.items()
    }
    digests: dict[str, dict[str, Any]] = {name: identify_cached(paths[name]) for name in paths}
    sources = {name: digests.pop(name)["sha256"] for name in paths if declared.is_source(name)}
    for role, path in outside.items():
        digests[role] = {**identify_named(role, path), "outside": True}
    return Snapshot(sources, digests, stamps)


def stamp_each(project: Project, names: Iterable[str]) -> dict[str, str]:
    return {name: _stamp(project.root / name) for name in names}


def clear_outputs(project: Project, declared: Declaration) -> dict[str, str]:
    """Remove the last run's receipt. Gives the stamps of old files that are not ours to remove."""
    receipt = project.receipt_path(declared.name)
    receipt.unlink(missing_ok=True)
    for draft in receipt.parent.glob(".*.tmp"):  # of a run that was killed as it wrote
        if draft.name.startswith(f".{receipt.name}."):
            draft.unlink()
    if not declared.address:
        return stamp_each(project, project.output_files(declared))
    # DVC has removed these already, but a run that it lost track of may have written them since.
    for name in declared.file_outs:
        path = project.root / name
        if name in declared.persisted:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return {}


def digest_outputs(
    project: Project, declared: Declaration, old: Mapping[str, str], *, complete: bool
) -> tuple[dict[str, Digests], list[str]]:
    """What this run wrote, and the names of older files among its outputs that it left alone."""
    names = project.output_files(declared)
    leftovers = {name for name in names if name in old and old[name] == _stamp(project.root / name)}
    written = [name for name in names if name not in leftovers]
    if not complete:  # a file may be cut short, and is evidence all the same
        files = [name for name in written if (project.root / name).is_file()]
        return {name: {"sha256": digest_file(project.root / name)} for name in files}, []
    unwritten = [
        out
        for out in declared.file_outs
        if not matches(out, declared.ignored)
        and not any(is_within(name, [out]) for name in written)
        and (not (project.root / out).exists() or any(is_within(n, [out]) for n in leftovers))
    ]
    if unwritten:
        raise HarnessError(f"it did not write {', '.join(unwritten)}, which is among its outputs")
    return {name: identify_cached(project.root / name) for name in written}, sorted(leftovers)


def _stamp(path: Path) -> str:
    return stamp_files(map(str, list_files(path)))[0]
