"""One writer a stage, and one an output."""

import fcntl
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from harness.errors import UsageError
from harness.project.dvc_yaml import Project, is_within

logger = logging.getLogger(__name__)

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
            logger.info(f"{stage}: waiting for another run of this stage to end")
            fcntl.flock(file, fcntl.LOCK_EX)
        file.truncate(0)  # the last run's claim
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def claim_places(project: Project, stage: str, places: Sequence[str]) -> None:
    """Refuse to share an output with a run that is at work: each would claim the other's files.

    The caller holds the stage's lock. `places` are paths, or patterns for them.
    """
    own = lock_path(project, stage)
    own.write_text(json.dumps(list(places)))
    for path in sorted(project.scratch().glob("*.lock")):
        if path == own or str(path) == os.environ.get(HELD_BY_PARENT):
            continue
        theirs = _claimed(path)
        shared = [ours for ours in places for place in theirs if _overlap(ours, place)]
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
