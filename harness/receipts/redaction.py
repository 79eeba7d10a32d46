"""What a receipt may not hold: a secret, or an absolute path in its command line.

A secret is told from a setting by its name or its shape. In doubt, it is a secret.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.project.dvc_yaml import Project, is_outside

REDACTED = "<redacted>"
OUTSIDE = "<outside>/"

_SHORTEST_SECRET = 6
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ALWAYS_SECRET = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie"
    r"|(api|access|private|auth|license)[_.-]?(key|token)",
    re.IGNORECASE,
)
_OFTEN_SECRET = re.compile(r"\w*token|keys?|auth|pat|pass|pwd|sig|signature")
# In machine learning, a token is mostly a piece of text, and a key a column or a part of attention.
_BEFORE_A_TOKEN = re.compile(
    r"[be]o[st]|pad(ding)?|unk|sep|cls|mask|stop|start|end|special|image|video|audio|think(ing)?"
    r"|per|next|first|last|new|num|max|min|lang(uage)?|label|prompt|answer|sentinel|prefix"
)
_BEFORE_ANOTHER = re.compile(
    r"num|text|label|input|output|prompt|completion|question|answer|response|instruction|context"
    r"|messages?|role|content|source|target|chosen|rejected|metric|sort|group|id|column|query"
    r"|head|forward|backward|single|multi"
)
_AFTER_A_SETTING = re.compile(
    r"ids?|dim|heads?|len(gth)?|size|budget|limit|count|type|at|k|column|field|name|file|path|dir"
    r"|dropout|level|rate|index|sock|weight|threshold"
)
_NO_SECRET = re.compile(r"|\d{1,3}([.,]\d{1,3})*|true|false|none|null|<[^<>]*>", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{20,}")
_SECRET_SHAPES = re.compile(
    # A URL's password may hold `@` and `/`, so it runs to the last `@`.
    r"""(?<=://)([^\s/@:'"]*:[^\s'"]*|[^\s/'"]+)(?=@)|(?<=[Bb]earer )[\w.~+/=-]+"""
    r"|\b(hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|(sk|glpat|xox[a-z])-[\w-]{20,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)"
)
_LIKE_A_KEY = re.compile(r"(?=.*\d)[\w.+/=-]{8,}")
_DIGEST = re.compile(r"[0-9a-f]{64}")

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


def _may_name_a_secret(name: str) -> bool:
    words = map(str.lower, _WORD.findall(name))
    return bool(_ALWAYS_SECRET.search(name) or any(map(_OFTEN_SECRET.fullmatch, words)))


def _is_secret(name: str, value: str) -> bool:
    """`name` is that of a flag, a variable, a header or a key."""
    if _ALWAYS_SECRET.search(name):
        return value.lower() not in ("", "true", "false")
    words = ["", *map(str.lower, _WORD.findall(name)), ""]
    return not _NO_SECRET.fullmatch(value) and any(
        _OFTEN_SECRET.fullmatch(word)
        and (_RANDOM.fullmatch(value) or not _is_a_setting(before, word, after))
        for before, word, after in zip(words, words[1:], words[2:], strict=False)
    )


def _is_a_setting(before: str, word: str, after: str) -> bool:
    leading = _BEFORE_A_TOKEN if word.endswith("token") else _BEFORE_ANOTHER
    return bool(leading.fullmatch(before) or _AFTER_A_SETTING.fullmatch(after))


def redact(value: Any) -> Any:
    """A JSON value without the environment's secrets, or what has a secret's name or shape."""
    secrets = [
        secret
        for name, secret in os.environ.items()
        if name != "PWD" and len(secret) >= _SHORTEST_SECRET and _is_secret(name, secret)
    ]
    return _redact("", value, sorted(secrets, key=len, reverse=True))


def _redact(name: str, value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _redact(key, item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact("", item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    # Keys of results are often the user's own words, such as a head called `auth`.
    likely = _ALWAYS_SECRET.search(name) or _LIKE_A_KEY.fullmatch(value)
    if likely and _is_secret(name, value) and not _DIGEST.fullmatch(value):
        return REDACTED
    for secret in secrets:
        value = value.replace(secret, REDACTED)
    return _SECRET_SHAPES.sub(REDACTED, value)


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
    return flag.startswith("-") and _is_secret(flag, value)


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
        asks = _takes_a_secret if joint.isspace() else _is_secret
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
    return name in (*_USER_FLAGS, "login") or _may_name_a_secret(name)


def _portable(text: str, project: Project) -> str:
    def shorten(path: str) -> str:
        name = project.relative(path)
        return OUTSIDE + Path(path).name if is_outside(name) else name

    if text.startswith("/") and os.path.lexists(text):  # it may hold a space
        return shorten(text)
    return _ABSOLUTE_PATH.sub(lambda match: shorten(match[0]), text)
