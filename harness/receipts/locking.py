"""One writer a stage."""

import fcntl
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from harness.receipts.project import Project


@contextmanager
def locked(project: Project, stage: str) -> Iterator[int]:
    """The stage's own process holds the lock, for it outlives a DVC that was killed.

    Gives the descriptor, so that a child can hold the lock when its parent is killed too.
    """
    with (project.scratch() / f"{stage}.lock").open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"{stage}: waiting for another run of this stage to end", file=sys.stderr)
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
