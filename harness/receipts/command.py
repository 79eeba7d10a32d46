"""A command line as a receipt may hold it: no secret and no absolute path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from harness.identity.runtime import SECRET_NAME
from harness.receipts.project import Project

REDACTED = "<redacted>"
_SHORTEST_SECRET = 6
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_ASSIGNMENT = re.compile(r"([\w.-]+)=([^,&\s]*)")


def describe_command(arguments: Sequence[str], project: Project) -> list[str]:
    described = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        follows_secret_flag = re.fullmatch(r"-[\w-]+", previous) and SECRET_NAME.search(previous)
        described.append(REDACTED if follows_secret_flag else _describe(argument, project))
    if described and re.fullmatch(r"python[\d.]*", Path(arguments[0]).name):
        described[0] = "python"
    return described


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and name != "PWD" and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, REDACTED)
    return _URL_CREDENTIALS.sub(REDACTED, text)


def _describe(argument: str, project: Project) -> str:
    def describe_assignment(match: re.Match[str]) -> str:
        name, value = match.groups()
        return f"{name}={REDACTED if SECRET_NAME.search(name) else _portable(value, project)}"

    return _ASSIGNMENT.sub(describe_assignment, _portable(redact(argument), project))


def _portable(text: str, project: Project) -> str:
    if not text.startswith("/"):
        return text
    path = Path(text)
    return project.relative(path) if path.is_relative_to(project.root) else f"<outside>/{path.name}"
