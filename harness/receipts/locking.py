"""One writer a stage."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import UsageError
from harness.receipts.project import Project

HELD_BY_PARENT = "HARNESS_LOCK"
"""Set for a child, which would otherwise wait for its own parent for ever."""


def lock_path(project: Project, stage: str) -> Path:
    return project.scratch() / f"{stage}.lock"


def is_running(project: Project, stage: str) -> bool:
    with lock_path(project, stage).open("ab") as file:
        try:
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
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"{stage}: waiting for another run of this stage to end", file=sys.stderr)
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
