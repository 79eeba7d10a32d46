"""A command line as a receipt may hold it: no secret and no absolute path."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.project.dvc_yaml import Project, is_outside
from harness.receipts.redaction import REDACTED, is_secret, may_name_a_secret, redact

OUTSIDE = "<outside>/"

_USER_FLAGS = ("-u", "--user")  # curl's USER:PASSWORD
_PLAIN_WORDS = ("key", "keys", "pass", "signature")
_FLAG = re.compile(r"-[\w.-]+")
_SHELL_FLAG = re.compile(r"-[a-z]*c")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(=|\\?["']\s*[:=]\s*|:(?!//)\s*| +(?!--))""")
_QUOTED = r"""\\"(?:(?!\\").)*\\"|"(?:\\.|[^"\\])*"|'[^']*'|\[[^\]]*\]"""
_NEXT_PAIR = r"[,&;]\s*[\w.-]+="
# Where a value ends depends on what holds it: a password may have spaces, commas and ampersands.
_IN_A_SCRIPT = re.compile(rf"{_QUOTED}|(?:(?!{_NEXT_PAIR})\S)*")
_IN_AN_ARGUMENT = re.compile(rf"{_QUOTED}|(?:(?!{_NEXT_PAIR}| --).)*", re.DOTALL)
_IN_A_HEADER = re.compile(rf"""{_QUOTED}|[^'"\n}}]*""")
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=,'"])/[^\s,'"/][^\s,'"]*""")


def describe_command(arguments: Sequence[str], project: Project) -> list[str]:
    described: list[str] = []
    flag = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if flag and not argument.startswith("--") and _takes_a_secret(flag, argument):
            described.append(REDACTED)
            if flag.endswith(("keys", "tokens", "secrets")):  # as `--api-keys A B`
                continue
        elif equals and _FLAG.fullmatch(name) and _takes_a_secret(name, value):
            described.append(f"{name}={REDACTED}")
        else:
            is_script = bool(_SHELL_FLAG.fullmatch(flag))
            described.append(_portable(_hide_values(redact(argument), is_script), project))
        flag = argument if _FLAG.fullmatch(argument) or argument == "login" else ""
    if described and re.fullmatch(r"python[\d.]*", Path(arguments[0]).name):
        described[0] = "python"
    return described


def altered_arguments(described: Sequence[str], mark: str) -> Iterator[str]:
    """Those with the mark of something hidden or shortened, each after its flag."""
    for previous, argument in zip(["", *described], described, strict=False):
        if mark in argument:
            yield f"{previous} {argument}" if _FLAG.fullmatch(previous) else argument


def _takes_a_secret(flag: str, value: str) -> bool:
    if flag in _USER_FLAGS:
        return ":" in value
    if flag == "login":  # `wandb login KEY`
        return not value.startswith("-")
    return flag.startswith("-") and is_secret(flag, value)


def _hide_values(text: str, is_script: bool) -> str:
    """In `NAME=VALUE`, `NAME: VALUE`, `"NAME": VALUE` and `--NAME VALUE`, at any depth."""
    kept, position = "", 0
    while found := _NAME.search(text, position):
        name, joint = found.groups()
        if ":" in joint:
            pattern = _IN_A_HEADER
        else:
            pattern = _IN_A_SCRIPT if is_script or joint.isspace() else _IN_AN_ARGUMENT
        kept, position = kept + text[position : found.end()], found.end()
        asks = _takes_a_secret if joint.isspace() else is_secret
        value = pattern.match(text, position) if _is_suspect(found) else None
        if value and asks(name, value[0].strip("'\", ")):
            kept, position = kept + REDACTED, value.end()
    return kept + text[position:]


def _is_suspect(found: re.Match[str]) -> bool:
    """Only then is the value read, or a long script would be slow."""
    name, joint = found.groups()
    follows_a_word = re.fullmatch(r"[a-z] ", found.string[: found.start()][-2:])
    if joint.startswith(":") and follows_a_word and name.lower() in _PLAIN_WORDS:
        return False  # prose, as "Answer key: B"
    return name in (*_USER_FLAGS, "login") or may_name_a_secret(name)


def _portable(text: str, project: Project) -> str:
    def shorten(path: str) -> str:
        name = project.relative(path)
        return OUTSIDE + Path(path).name if is_outside(name) else name

    if text.startswith("/") and os.path.lexists(text):  # it may hold a space
        return shorten(text)
    return _ABSOLUTE_PATH.sub(lambda match: shorten(match[0]), text)
