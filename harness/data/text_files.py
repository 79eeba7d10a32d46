"""A data file's bytes as text. A fault is a ValueError that names the line."""

import io
import logging
import re
from pathlib import Path
from typing import TextIO

logger = logging.getLogger(__name__)
# It takes an empty file for one that it could not decode, and warns of replaced characters.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)

# Sound files have such lines: in GBK, 女 has the bytes of Ů, and 谢谢 those of лл.
_BY_CHANCE = re.compile(r"[\0-\x7f]*(?:[\u0100-\u07ff][\0-\x7f]*){1,9}")


def open_text(path: Path, encoding: str | None) -> TextIO:
    """`encoding` is only for what is not Unicode: a train file may need it, and its test not."""
    from bs4 import UnicodeDammit  # slow to import

    raw = path.read_bytes()
    named = ["utf-8", encoding] if encoding else ["utf-8"]
    if b"\0" in raw:  # as in UTF-16 without a mark, which would pass for UTF-8
        named = named[-1:]
    # Any bytes fit Latin-1, so the library stops there and never guesses, which is slow.
    read = UnicodeDammit(raw, user_encodings=[*named, "latin-1"])
    mark, used = read.detector.sniffed_encoding, read.original_encoding
    allowed = [mark] if mark else named
    fits = used in map(read.find_codec, allowed)
    if encoding and not mark and not (fits and used == "utf-8") and raw:
        _require_known(encoding)
        _require_one_encoding(raw, encoding, str(path))
    if read.markup and (not fits or "\0" in str(read.unicode_markup)):
        raise ValueError(
            f"{_first_fault(read.markup, allowed[-1])}: save the file as UTF-8, "
            "or in a pipeline set data.encoding (cp1252 for most files from Windows)"
        )
    return io.TextIOWrapper(io.BytesIO(read.markup), encoding=used)


def _require_known(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise ValueError(f"data.encoding: {encoding!r} is no text encoding") from error


def _require_one_encoding(raw: bytes, encoding: str, file: str) -> None:
    """No line that is also UTF-8 is read as something else without a word."""
    utf8: dict[int, str] = {}
    others: list[int] = []
    for number, line in enumerate(raw.splitlines(), start=1):
        if not line.isascii():
            try:
                utf8[number] = line.decode()
            except UnicodeDecodeError:
                others.append(number)
    if not (utf8 and others):
        return
    # A Latin code page next to never spells UTF-8.
    no_chance = b"\xe9".decode(encoding, "ignore") == "é" or len(utf8) > len(others)
    for number, text in utf8.items():
        if no_chance or not _BY_CHANCE.fullmatch(text):
            raise ValueError(
                f"line {number} is UTF-8 and line {others[0]} is not, so data.encoding "
                f"({encoding}) would garble some rows: save all of the file as UTF-8"
            )
    first = min(utf8)
    more = f" (and {len(utf8) - 1:,} more like it)" if len(utf8) > 1 else ""
    logger.warning(
        f"warning: {file}: line {first}{more} was read as {encoding}, and in UTF-8 it would be "
        f"{utf8[first]!r:.60}: if that is what it says, save all of the file as UTF-8"
    )


def _first_fault(raw: bytes, encoding: str) -> str:
    try:
        before = raw.decode(encoding).partition("\0")[0]
        cause = "holds a NUL, as UTF-16 without a byte-order mark does"
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        cause = f"is not {encoding.upper().removesuffix('-SIG')} text"
    breaks = before.count("\n") + before.count("\r") - before.count("\r\n")
    return f"line {breaks + 1} {cause}"
