"""Small pieces of wording, and rows as aligned text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from harness.errors import first_few, printable

Row = tuple[str, ...]

_DIGEST = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{56}\b")
_LONGEST_VALUE = 160


def shown(value: Any) -> str:
    """A value as a person would write it, with digests cut to eight digits."""
    if value is None:
        return "none"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = _DIGEST.sub(r"\1", text)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def change(old: Any, new: Any) -> str:
    if old is None and new is None:
        return "is null on one side, and not written on the other"
    was, now = shown(old), shown(new)
    if was == now:  # as 1 and "1" would be, or two long texts
        was, now = (json.dumps(value, ensure_ascii=False, default=str) for value in (old, new))
    return f"{was} → {now}"


def percent(share: Any) -> str:
    return f"{share:.1%}" if type(share) in (int, float) else shown(share)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_failure(exit_code: int, findings: int) -> str:
    outcome = {1: "does not hold", 2: "unreadable input", 3: "cannot tell"}[exit_code]
    return f"{outcome}: {count(findings, 'finding')}"


def some(names: Iterable[Any], most: int = 5) -> str:
    return first_few([shown(name) for name in names], most)


def aligned(rows: Sequence[Row]) -> list[str]:
    """In a row of two cells, the second runs on across the columns of the longer rows."""
    rests = iter(table([row[1:] for row in rows if len(row) > 2]))
    return table([(row[0], next(rests) if len(row) > 2 else row[1]) for row in rows])


def table(rows: Sequence[Row], gap: str = "   ") -> list[str]:
    from tabulate import simple_separated_format, tabulate

    # It would break a cell at a newline, and take an escape sequence for a colour.
    cells = [list(map(printable, row)) for row in rows]
    layout = simple_separated_format(gap)
    text = tabulate(cells, tablefmt=layout, disable_numparse=True, preserve_whitespace=True)
    return text.split("\n") if rows else []


def without_repeats(rows: Sequence[Row]) -> list[Row]:
    """Blank the leading cells that the row above has already said."""
    result, above = [], Row()
    for row in rows:
        same = 0
        while same < min(len(row), len(above)) - 1 and row[same] == above[same]:
            same += 1
        result.append(("",) * same + row[same:])
        above = row
    return result
