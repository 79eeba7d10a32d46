"""Telling a secret from a setting, by its name or its shape. In doubt, it is a secret."""

import os
import re
from typing import Any

REDACTED = "<redacted>"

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


def may_name_a_secret(name: str) -> bool:
    words = map(str.lower, _WORD.findall(name))
    return bool(_ALWAYS_SECRET.search(name) or any(map(_OFTEN_SECRET.fullmatch, words)))


def is_secret(name: str, value: str) -> bool:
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
        if name != "PWD" and len(secret) >= _SHORTEST_SECRET and is_secret(name, secret)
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
    if likely and is_secret(name, value) and not _DIGEST.fullmatch(value):
        return REDACTED
    for secret in secrets:
        value = value.replace(secret, REDACTED)
    return _SECRET_SHAPES.sub(REDACTED, value)
