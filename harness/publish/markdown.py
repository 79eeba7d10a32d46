"""Markdown in which a user's text stays text."""

import re
from collections.abc import Iterable

from harness.errors import printable

Row = tuple[str, ...]

_PLAIN = re.compile(r"(?:[^\W_]|(?<=[^\W_])_(?=[^\W_])|[ .,;/()%+='\"→×…-]|:(?= )|:(?=\d))*")
_MARKUP = re.compile(r"[^\w ,=%/-]|_", re.ASCII)
_LONGEST_CELL = 300


def inert(text: str) -> str:
    """Markdown that shows the text and does nothing else: no markup, link, mention or HTML."""
    text = printable(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…")
    if _PLAIN.fullmatch(text) and "www." not in text.lower():
        return text
    escaped = _MARKUP.sub(lambda m: f"&#{ord(m[0])};" if m[0].isascii() else m[0], text)
    return f"<code>{re.sub(r'(?<!www)&#46;', '.', escaped, flags=re.IGNORECASE)}</code>"


def markdown_table(header: Row, rows: Iterable[Row]) -> list[str]:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    # A short row keeps its last cell in the last column.
    full = [(*row[:-1], *[""] * (len(header) - len(row)), row[-1]) for row in rows]
    body = [line(map(inert, row)) for row in full]
    return [line(header), line(["---"] * len(header)), *body, ""] if body else []
