"""The folder of checkpoints. Those of a finished run stay until DVC has recorded its receipt.

If DVC is killed, or the machine is taken before it writes dvc.lock, it runs the stage again.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO

from harness.project.dvc_yaml import Project

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "HARNESS_CHECKPOINTS"
FINISHED = "finished"
"""A file among the checkpoints, with the MD5 by which dvc.lock will name the receipt."""
_LOCK = "lock"


def checkpoint_root(project: Project) -> Path:
    named = os.environ.get(FOLDER_VARIABLE)
    return Path(named).expanduser() if named else project.scratch() / "checkpoints"


def hold(folder: Path) -> BinaryIO:
    """One run at a time in a folder, until the file that this gives is closed."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info(f"train: waiting for another run of the same training: {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock.fileno()).st_nlink:  # or its last holder has removed the folder
            return lock
        lock.close()


def receipt_md5(project: Project, stage: str) -> str:
    path = project.receipt_path(stage)
    content = path.read_bytes() if path.is_file() else b""
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def settle_finished(project: Project, stage: str = "train") -> None:
    """Remove those that DVC has recorded, and reopen one whose receipt is here unrecorded."""
    lock_file = project.root / "dvc.lock"
    recorded = lock_file.read_text(errors="replace") if lock_file.is_file() else ""
    for marker in checkpoint_root(project).glob(f"*/{FINISHED}"):
        # Another run may hold the folder, or have removed it.
        with (
            contextlib.suppress(OSError, UnicodeError),
            (marker.parent / _LOCK).open("r+b") as lock,
        ):
            md5 = marker.read_text()
            # The volume may hold other people's folders.
            if not re.fullmatch("[0-9a-f]{64} [0-9a-f]{32}", f"{marker.parent.name} {md5}"):
                continue
            if f"md5: {md5}" in recorded:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(marker.parent)
            elif md5 == receipt_md5(project, stage):
                marker.unlink()
