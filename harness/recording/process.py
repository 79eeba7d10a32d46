"""A process that is ours, as a command, a stage or a gate's worker: its log, and how it ends."""

import atexit
import ctypes
import errno
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from harness.errors import HarnessError, UsageError, printable_lines

_OF_A_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
SPIN_COUNT = 10_000


class _Stderr(logging.Handler):
    """Unlike a `StreamHandler`, it follows `sys.stderr` when that is redirected."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(f"{printable_lines(record.getMessage())}\n")
        sys.stderr.flush()


_HANDLER = _Stderr()


def log_to_stderr() -> None:
    """Calling it again changes nothing."""
    logger = logging.getLogger("harness")
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a script's own root handler would repeat each line


@contextmanager
def exiting_on_error(who: str) -> Iterator[None]:
    """What `cli.main` is to a command, for a stage: it shows the log, and words an error."""
    log_to_stderr()
    try:
        yield
    except HarnessError as error:
        _exit(who, error)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _exit(who, UsageError(f"cannot write: {error}; make room and run it again"))
        if error.filename and error.errno in _OF_A_PATH:
            _exit(who, UsageError(f"cannot use {error.filename!r}: {error.strerror}"))
        raise


def _exit(who: str, error: HarnessError) -> NoReturn:
    # Not logged: a script that turns logging off must still say why it ended.
    sys.stderr.write(printable_lines(f"{who}: {error}\n"))
    raise SystemExit(error.exit_code) from None


def spare_the_collector() -> None:
    """Full collections walk all of torch and transformers, for a fifth of their import time."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(_skip_the_last_collection)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and frees few, which it would only walk again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def limit_spinning() -> None:
    """Before torch is imported. A setting of the user's is kept.

    Between operators, OpenMP's threads spin for milliseconds. On a busy machine they then keep
    each other off the cores. If they slept much sooner, most operators would have to wake them.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system, and the next one faults its pages in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _skip_the_last_collection() -> None:
    """Not with nanobind loaded, as by Triton 3.9: it reports all that is left as a leak."""
    if not any(meta.__module__ == "nanobind" for meta in type.__subclasses__(type)):
        gc.freeze()
