"""Digests remembered by inode, size, mtime and ctime. Only recording uses them."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import platformdirs

from harness.identity.files import unreadable, write_atomically

T = TypeVar("T")

# Within one tick of the file system's clock, a second edit would leave the timestamps alone.
_SETTLE_NS = 2_000_000_000


def cache_folder() -> Path:
    return Path(os.environ.get("HARNESS_CACHE") or platformdirs.user_cache_dir("harness"))


def remembered(name: str, files: Sequence[str | Path], compute: Callable[[], T]) -> T:
    """The JSON value that `compute` last gave for `name`, unless one of the files changed."""
    started = time.time_ns()
    stamp, last_change = stamp_files(files)
    entry = cache_folder() / hashlib.sha256(os.fsencode(name)).hexdigest()
    # A cache that is absent, torn or read-only costs time and never changes an answer.
    with contextlib.suppress(OSError, ValueError, TypeError):
        known_stamp, value = json.loads(entry.read_bytes())
        if known_stamp == stamp:
            return value
    value = compute()
    if started - last_change > _SETTLE_NS and stamp_files(files)[0] == stamp:
        with contextlib.suppress(OSError):
            write_atomically(entry, json.dumps([stamp, value]).encode(), durable=False)
    return value


def stamp_files(files: Iterable[str | Path]) -> tuple[str, int]:
    """A digest that any write to the files changes, and the time of the last such write."""
    stamp, last_change = hashlib.sha256(), 0
    for name in map(str, files):
        try:
            stat = os.stat(name)  # noqa: PTH116 - strings keep a walk of torch fast
        except OSError as error:
            raise unreadable(Path(name), error) from error
        fields = (name, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        stamp.update(repr(fields).encode())
        last_change = max(last_change, stat.st_ctime_ns)
    return stamp.hexdigest(), last_change
