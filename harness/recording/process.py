"""A process that is ours, as a command, a stage or a gate's worker: its log, and how it ends."""

import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from harness.errors import HarnessError, UsageError, printable_lines

_OF_A_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)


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
