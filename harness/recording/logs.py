"""Where the package's log goes when it runs as a command or as a stage."""

import logging
import sys

from harness.errors import printable_lines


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
