"""Every error of ours, each with the exit code that a command gives for it."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any


class HarnessError(Exception):
    """Something does not hold: a mismatch, a failed gate, a refusal."""

    exit_code = 1


class UsageError(HarnessError):
    """Bad usage, bad params or unreadable input."""

    exit_code = 2


class CannotTell(HarnessError):
    """The question has no answer here, as when an artifact is absent."""

    exit_code = 3


class NotRun(CannotTell):
    """A kernel that was asked for is not installed, or cannot run on this device."""


class KernelDidNotRun(HarnessError):
    """A back end was named, but something else computed the result."""


class AdapterRefused(HarnessError):
    """An adapter does not fit its base exactly."""


class GateFailed(HarnessError):
    """A parity or repeat check failed. `report` holds every figure that it measured."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def worst_exit_code(codes: Iterable[int]) -> int:
    return max(codes, key=(0, 3, 1, 2).index, default=0)


def require_extra(extra: str, modules: Iterable[str]) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UsageError(
            f"the `{extra}` extra is not installed (no {', '.join(missing)}): "
            f"install it from where harness came, as `pip install 'WHEEL_OR_CHECKOUT[{extra}]'`"
        )


def require_train_extra() -> None:
    require_extra("train", ("torch", "transformers", "peft", "tokenizers", "joblib", "pyarrow"))


def one_line(message: object) -> str:
    return " ".join(str(message).split())


def first_few(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def printable(text: str) -> str:
    """Names come from untrusted files, and a control character would drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(message: object) -> str:
    return "\n".join(map(printable, str(message).split("\n")))
