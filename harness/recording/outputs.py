"""A run's outputs: it claims the files that it wrote, and no others."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from harness.errors import HarnessError, UsageError
from harness.identity.artifacts import identify_cached
from harness.identity.files import digest_file
from harness.project.dvc_yaml import Declaration, Project, is_within
from harness.receipts.receipt import Digests
from harness.receipts.store import read_if_intact
from harness.recording.snapshot import require_plain_names, stamp_each


def require_writable(project: Project, name: str) -> None:
    path = project.root / name
    folder = next(above for above in (path, *path.parents) if above.is_dir())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        where = project.relative(folder)
        raise UsageError(f"cannot write {name}: the folder {where}: {error.strerror}") from None


def clear_outputs(project: Project, declared: Declaration, *, waited: bool) -> dict[str, str]:
    """Remove the last run's receipt. Gives the stamps of the files that lie among the outs.

    `waited`: another run of the stage was still at work when this one began.
    """
    receipt = project.receipt_path(declared.name)
    last = read_if_intact(receipt)
    receipt.unlink(missing_ok=True)
    for draft in receipt.parent.glob(f".{glob.escape(receipt.name)}.*.tmp"):
        draft.unlink()  # of a run that was killed as it wrote
    # DVC has removed these already, but a run that it lost track of may have written them since.
    # Any other file there was made by the stage's own command line, as `tee` would.
    removed = [out for out in declared.file_outs if out not in declared.persisted]
    for name in project.files_under(removed) if declared.address else ():
        if waited or (last and name in last.outputs):
            _remove(project, name, removed)
    paths = {name: project.root / name for name in project.output_files(declared)}
    # A file that the shell has just emptied for the command is the run's, even if it stays empty.
    emptied = {n for n, path in paths.items() if is_redirected(path) and not path.stat().st_size}
    return stamp_each(project, paths.keys() - emptied)


def find_outputs(
    project: Project, declared: Declaration, old: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The files that it wrote, and the older ones among its outs, which it left alone."""
    names = project.output_files(declared)
    require_plain_names(names)
    now = stamp_each(project, (name for name in names if name in old))
    leftovers = {name for name in now if now[name] == old[name]}
    return [name for name in names if name not in leftovers], sorted(leftovers)


def require_complete(
    project: Project, declared: Declaration, written: list[str], leftovers: list[str]
) -> None:
    for out in declared.file_outs:
        if declared.ignores(out) or any(is_within(name, [out]) for name in written):
            continue
        if any(is_within(name, [out]) for name in leftovers):
            raise HarnessError(
                f"it did not write {out}, which is among its outputs: what is there is older "
                "than this run. Remove it and run again, or do not declare it if it is a cache"
            )
        if not (project.root / out).exists():
            raise HarnessError(f"it did not write {out}, which is among its outputs")


def digest_outputs(project: Project, names: list[str], *, complete: bool) -> dict[str, Digests]:
    if complete:
        return {name: identify_cached(project.root / name) for name in names}
    # A file may be cut short, and is evidence all the same.
    files = [name for name in names if (project.root / name).is_file()]
    return {name: {"sha256": digest_file(project.root / name)} for name in files}


def _remove(project: Project, name: str, outs: list[str]) -> None:
    path = project.root / name
    # A link leads to files that are not the stage's, and an empty file may be open in a pipeline.
    if path.resolve() != path or not path.stat().st_size or is_redirected(path):
        return
    path.unlink()
    with contextlib.suppress(OSError):  # it ends at the first folder that holds more
        for folder in path.parents:
            if is_within(project.relative(folder), outs):
                folder.rmdir()


def is_redirected(path: Path, descriptors: tuple[int, ...] = (1, 2)) -> bool:
    """Has the shell opened it as the command's standard output or error?"""
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    return False
