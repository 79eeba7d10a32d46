"""File locks: one writer for each stage, and for each output."""

import fcntl
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor, unlock_descriptor

from harness.errors import UsageError
from harness.project.dvc_yaml import Declaration, Project, is_within

logger = logging.getLogger(__name__)

HELD_BY_PARENT = "HARNESS_LOCK"
"""Set for a child, which would otherwise wait for its own parent for ever."""


def lock_path(project: Project, stage: str) -> Path:
    return project.scratch() / f"{stage}.lock"


def open_locked(path: Path, waiting: str) -> BinaryIO:
    """The lock lasts until the file is closed. `waiting` is logged if another process has it.

    `FileLock` would hide the descriptor, and fall back on a marker file that outlives a kill.
    """
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
        if not lock_descriptor(file.fileno(), blocking=False):
            logger.info(waiting)
            lock_descriptor(file.fileno())
        if os.fstat(file.fileno()).st_nlink:  # or its last holder has removed it
            return file
        file.close()


def is_running(project: Project, stage: str) -> bool:
    with lock_path(project, stage).open("ab") as file:
        try:
            # Shared, which filelock's is not: two that ask at once must not see each other.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextmanager
def locked(project: Project, stage: str) -> Iterator[int]:
    """The stage's own process holds the lock, for it outlives a DVC that was killed.

    Gives the descriptor, so that a child can hold the lock when its parent is killed too.
    """
    path = lock_path(project, stage)
    if os.environ.get(HELD_BY_PARENT) == str(path):
        raise UsageError(f"{stage} records its own receipt: take `harness run` off its command")
    with open_locked(path, f"{stage}: waiting for another run of this stage to end") as file:
        file.truncate(0)  # the last run's claim
        try:
            yield file.fileno()
        finally:
            unlock_descriptor(file.fileno())  # a process that the run left behind may have it open


def claim_outputs(project: Project, declared: Declaration) -> None:
    """Refuse to share an output with a run that is at work: each would claim the other's files.

    The caller holds the stage's lock.
    """
    outputs = [*declared.file_outs, *declared.metrics_patterns]
    own = lock_path(project, declared.name)
    own.write_text(json.dumps(outputs))
    for path in sorted(project.scratch().glob("*.lock")):
        if path == own or str(path) == os.environ.get(HELD_BY_PARENT):
            continue
        theirs = _claimed(path)
        shared = [ours for ours in outputs for other in theirs if _overlap(ours, other)]
        if shared and is_running(project, path.stem):
            raise UsageError(
                f"{path.stem} is running, and also writes to {shared[0]}: "
                "wait for it to end, or give each run outputs of its own"
            )


def _claimed(path: Path) -> list[str]:
    try:
        return json.loads(path.read_bytes())
    except ValueError:  # its run has yet to claim, and will then see our claim
        return []


def _overlap(first: str, second: str) -> bool:
    return any(
        is_within(one, [other]) or fnmatchcase(one, other)
        for one, other in ((first, second), (second, first))
    )
