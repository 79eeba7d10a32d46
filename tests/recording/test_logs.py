"""Each case is a process of its own, because logging's settings are global."""

import subprocess
import sys

PREAMBLE = """
import logging
from harness.errors import UsageError
from harness.recording.process import exiting_on_error
logger = logging.getLogger("harness.anything")
"""


def run(script):
    return subprocess.run([sys.executable, "-c", PREAMBLE + script], capture_output=True, text=True)


def test_a_line_is_shown_once_and_cannot_drive_the_terminal():
    done = run(
        "logging.basicConfig(level=logging.DEBUG)\n"
        "with exiting_on_error('a'), exiting_on_error('b'):\n"
        "    logger.debug('hidden')\n"
        "    logger.info('100% of \\x1b[2J\\nrows')\n"
    )
    assert (done.stdout, done.stderr) == ("", "100% of \\x1b[2J\nrows\n")


def test_importing_the_package_shows_no_progress():
    assert run("logger.info('progress')").stderr == ""


def test_a_stage_says_why_it_ends_although_logging_is_off():
    done = run("logging.disable()\nwith exiting_on_error('train'):\n    raise UsageError('no')\n")
    assert (done.returncode, done.stderr) == (2, "train: no\n")
