"""Column names, and delimited text as spreadsheets and people save it."""

import csv
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

Record = tuple[str, dict[str, Any]]
"""Where a row is, as "line 7", and its values by folded column name."""

TWICE = object()
"""The value under a name that a row has twice: a fault only if that column is read."""

_HEADER_WITHIN = 20
_DELIMITERS = ",;\t|"
_LONGEST_CELL = 2**31 - 1


class NoSuchColumn(ValueError):
    """The caller knows which param or flag names the columns."""


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


def by_name(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in pairs:
        key = fold(name)
        row[key] = TWICE if key in row else value
    return row


def read_table(lines: Iterator[str], columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_CELL)
    top = list(islice(lines, _HEADER_WITHIN))
    above, delimiter = _find_header(top, columns)
    # In `a, b` the spaces belong to the delimiter, and a quote may follow them.
    spaced = all(cell.startswith(" ") for cell in top[above].split(delimiter)[1:])
    reader = csv.reader(
        chain(top[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = above + 1
    header: list[str] = []
    try:
        for cells in reader:
            last = above + reader.line_num
            if not header:
                header = [fold(cell) for cell in cells]
                doubled = {name: TWICE for name in header if header.count(name) > 1}
            elif any(map(str.strip, cells)):
                _require_row(cells, header)
                if last > number and delimiter == "\t":
                    _require_one_row(cells, last)
                yield f"line {number}", dict(zip(header, cells, strict=True)) | doubled
            number = last + 1
    except csv.Error as error:
        raise ValueError(
            f"line {number}: a quote opens a cell and does not close it ({error!r:.60}); "
            "put such a cell in quotes, and double the quotes inside it"
        ) from error
    except ValueError as error:
        raise ValueError(f"line {number}: {error}") from error


def _find_header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str]:
    """The first line that has all the columns; a title may stand above it."""
    wanted = {fold(name) for name in columns}
    nearest: tuple[int, int, list[str]] = (0, 0, [])
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            found = wanted.intersection(map(fold, cells))
            if found == wanted:
                return index, delimiter
            if len(found) > nearest[0]:
                nearest = (len(found), index + 1, cells)
    matched, number, cells = nearest
    if matched:
        absent = ", ".join(repr(name) for name in columns if fold(name) not in map(fold, cells))
        raise NoSuchColumn(f"line {number} has no column {absent} (found: {cells!r:.200})")
    first = next((line.strip() for line in lines if line.strip()), "")
    raise NoSuchColumn(
        f"no header has the columns {', '.join(columns)} (the file begins {first[:80]!r})"
    )


def _require_row(cells: list[str], header: list[str]) -> None:
    if len(cells) != len(header):
        raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
    # Files joined end to end keep their byte-order marks.
    if all(fold(c.lstrip("\ufeff")) == name for c, name in zip(cells, header, strict=True)):
        raise ValueError("it repeats the header")


def _require_one_row(cells: list[str], last: int) -> None:
    """Many TSV files quote nothing, and there two stray quotes would swallow the rows between."""
    if all(line.count("\t") == len(cells) - 1 for line in "\t".join(cells).split("\n") if line):
        raise ValueError(
            f"a quote joins it to line {last}, yet each line looks like a row of its own; "
            "double the quotes and put their cells in quotes, or give JSON Lines"
        )
