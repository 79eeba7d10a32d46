"""The folder of checkpoints. Those of a finished run stay until DVC has recorded its receipt.

If DVC is killed, or the machine is taken before it writes dvc.lock, it runs the stage again.
"""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from harness.errors import UsageError
from harness.project.dvc_yaml import Project
from harness.project.lockfile import Lock, md5_of
from harness.recording.locking import open_locked

FOLDER_VARIABLE = "HARNESS_CHECKPOINTS"
FINISHED = "finished"
"""A file among the checkpoints, with the MD5 by which dvc.lock will name the receipt."""
_LOCK = "lock"


def checkpoint_root(project: Project) -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE)
    return Path(chosen).expanduser() if chosen else project.scratch() / "checkpoints"


def hold(folder: Path) -> BinaryIO:
    """One run at a time in a folder, until the file that this gives is closed."""
    waiting = f"train: waiting for another run of the same training: {folder}"
    return open_locked(folder / _LOCK, waiting)


def receipt_md5(project: Project, stage: str) -> str:
    path = project.receipt_path(stage)
    return md5_of(path.read_bytes() if path.is_file() else b"")


def settle_finished(project: Project, stage: str = "train") -> None:
    """Remove those that DVC has recorded, and reopen one whose receipt is here unrecorded."""
    for marker in checkpoint_root(project).glob(f"*/{FINISHED}"):
        # Another run may have removed the folder. If dvc.lock is unreadable, the folder stays.
        with (
            contextlib.suppress(OSError, UnicodeError, UsageError),
            (marker.parent / _LOCK).open("r+b") as lock,
        ):
            md5 = marker.read_text()
            # A shared disk may hold other people's folders.
            if not re.fullmatch("[0-9a-f]{64} [0-9a-f]{32}", f"{marker.parent.name} {md5}"):
                continue
            if Lock.read(project.root).has(md5):
                if lock_descriptor(lock.fileno(), blocking=False):
                    shutil.rmtree(marker.parent)
            elif md5 == receipt_md5(project, stage):
                marker.unlink()
