"""A command line as a receipt may hold it: no secret and no absolute path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.identity.runtime import SECRET_NAME
from harness.receipts.project import Project, is_outside

REDACTED = "<redacted>"
_SHORTEST_SECRET = 6
_SECRET_SHAPES = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|(?<=[Bb]earer )[\w.~+/=-]+"
    r"|\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|sk-[\w-]{20,}|AKIA[A-Z0-9]{16})"
)
_NAMED_VALUE = re.compile(r"""(--[\w-]+ +(?!-)|[\w.-]+=|"[\w.-]+": *)("[^"]*"|'[^']*'|[^,&\s]*)""")
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=,'"])/[^\s,'"/][^\s,'"]*""")


def describe_command(arguments: Sequence[str], project: Project) -> list[str]:
    described = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        after_secret_flag = re.fullmatch(r"-[\w-]+", previous) and SECRET_NAME.search(previous)
        if after_secret_flag and not argument.startswith("--"):
            described.append(REDACTED)
        else:
            described.append(_describe(argument, project))
    if described and re.fullmatch(r"python[\d.]*", Path(arguments[0]).name):
        described[0] = "python"
    return described


def redact(value: Any) -> Any:
    """A JSON value with the environment's secrets, and what has a token's shape, taken out."""
    secrets = [
        secret
        for name, secret in os.environ.items()
        if SECRET_NAME.search(name) and name != "PWD" and len(secret) >= _SHORTEST_SECRET
    ]
    return _redact(value, sorted(secrets, key=len, reverse=True))


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redact(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, REDACTED)
    return _SECRET_SHAPES.sub(REDACTED, value)


def _describe(argument: str, project: Project) -> str:
    def hide(match: re.Match[str]) -> str:
        name, value = match.groups()
        return name + (REDACTED if SECRET_NAME.search(name) else _NAMED_VALUE.sub(hide, value))

    def portable(path: str) -> str:
        name = project.relative(path)
        return f"<outside>/{Path(path).name}" if is_outside(name) else name

    text = _NAMED_VALUE.sub(hide, redact(argument))
    if text.startswith("/") and os.path.lexists(text):  # it may hold a space
        return portable(text)
    return _ABSOLUTE_PATH.sub(lambda match: portable(match[0]), text)
