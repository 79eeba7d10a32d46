"""Running a child as if we were not in between."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from types import FrameType

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_STOPPING = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2)


def run_child(
    command: Sequence[str], lock: int | None, variables: dict[str, str]
) -> tuple[int, int | None]:
    """Its status, negative for a signal; and the signal that asked it to stop, if one did."""
    child: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def forward(number: int, _: FrameType | None) -> None:
        received.append(number)
        # The terminal has sent it to the child too, and a second Ctrl-C often means "do not save".
        if child and not (number in _FROM_THE_KEYBOARD and _in_foreground()):
            child.send_signal(number)

    # One that is ignored, as under nohup, stays so for the child.
    handled = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in handled}
    try:
        if lock is not None:
            os.set_inheritable(lock, True)
        started = subprocess.Popen(command, close_fds=False, env=os.environ | variables)
        early, child = list(received), started
        for number in early:
            child.send_signal(number)
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return status, next((number for number in received if number in _STOPPING), None)


def _in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
