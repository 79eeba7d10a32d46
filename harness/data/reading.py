"""A user's file as examples. Whatever is in doubt is an error that says where."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from attrs import evolve

from harness.data.examples import ExampleT
from harness.data.records import read_records
from harness.data.tables import TWICE, NoSuchColumn, fold
from harness.errors import UsageError
from harness.identity.files import unreadable

Cells = Mapping[str, Any]


def read_file(
    path: Path,
    columns: Sequence[str],
    make: Callable[[str, Cells], ExampleT],
    encoding: str | None,
    named_by: str,
) -> list[ExampleT]:
    """`make` gets a row's id and cells. Rows are numbered from 1 unless each has its own `id`."""
    if len(set(map(fold, columns))) < len(columns):
        raise UsageError(f"{', '.join(columns)}: each must be a column of its own ({named_by})")
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        return _collect(path, columns, make, encoding)
    except OSError as error:
        raise unreadable(path, error) from error
    except NoSuchColumn as error:
        raise UsageError(f"{path}: {error}; name yours with {named_by}") from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error


def _collect(
    path: Path, columns: Sequence[str], make: Callable[[str, Cells], ExampleT], encoding: str | None
) -> list[ExampleT]:
    rows: list[ExampleT] = []
    never_seen, found = list(columns), ""
    for where, cells in read_records(path, columns, encoding):
        if never_seen:
            never_seen = [name for name in never_seen if fold(name) not in cells]
            found = found or ", ".join(cells)[:200]
        try:
            rows.append(make(_own_id(cells), cells))
        except NoSuchColumn as error:
            raise NoSuchColumn(f"{where}: {error}") from error
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from error
    if not rows:
        raise ValueError("it has no rows")
    if never_seen:
        raise NoSuchColumn(f"no row has {never_seen[0]!r} (found: {found})")
    if len({row.id for row in rows if row.id}) < len(rows):
        for index, row in enumerate(rows):
            rows[index] = evolve(row, id=str(index + 1))
    return rows


def _own_id(cells: Cells) -> str:
    own = cells.get("id")
    return text_cell(cells, "id").strip() if type(own) in (str, int) else ""


def filled_cell(cells: Cells, name: str) -> str:
    if (value := text_cell(cells, name)).strip():
        return value
    if fold(name) not in cells:
        raise NoSuchColumn(f"it has no {name!r} (found: {', '.join(cells)[:200]})")
    raise ValueError(f"{name} is empty")


def text_cell(cells: Cells, name: str) -> str:
    value = cells.get(fold(name))
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeError as error:
            raise ValueError(f"{name} holds half of a surrogate pair") from error
        return value
    if value is None:
        return ""
    if value is TWICE:
        raise ValueError(f"it has {name!r} twice")
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if isinstance(value, Decimal | date):
        return str(value)
    raise ValueError(f"{name} must be text, not {value!r:.40}")
