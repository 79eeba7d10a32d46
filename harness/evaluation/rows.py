"""Read the rows to score from JSON Lines or CSV. Whatever is in doubt is an error."""

import codecs
import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.data.examples import Example
from harness.errors import UsageError
from harness.identity.files import unreadable

Record = tuple[int, Mapping[str, Any]]
"""A line number, and that row's values by folded column name."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_HEADER_WITHIN = 20


def read_rows(path: Path, text: str, labels: Sequence[str]) -> list[Example]:
    """`text` and `labels` name columns. Rows are numbered from 1 unless each has its own `id`."""
    wanted = [_fold(name) for name in (text, *labels)]
    if len(set(wanted)) < len(wanted):
        raise UsageError("the text and each label must be a column of its own")
    try:
        content = _decode(path.read_bytes())
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or content.startswith("{")
        records = list(_json_lines(content) if is_json else _table(content, wanted))
        return _examples(records, text, labels)
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error


def _fold(name: str) -> str:
    return name.strip().casefold()


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        content = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text: save it as UTF-8 CSV") from error
    if "\0" in content:
        raise ValueError("this is not UTF-8 text: give JSON Lines or CSV, saved as UTF-8")
    return content.replace("\r\n", "\n").replace("\r", "\n")


def _json_lines(content: str) -> Iterator[Record]:
    for number, line in enumerate(content.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            # Labels are text, so a number stays as it is written.
            row = json.loads(line, parse_int=str, parse_float=str, object_pairs_hook=_folded)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"line {number} is not one JSON object: {cause}") from error
        if not isinstance(row, dict):
            raise ValueError(f"line {number} is not one JSON object, as JSON Lines needs")
        nested = row.get("labels")  # as the data stage writes them
        yield number, (row | nested if isinstance(nested, dict) else row)


def _folded(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    names = [_fold(name) for name, _ in pairs]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"it has {twice[0]!r} twice")
    return {name: value for name, (_, value) in zip(names, pairs, strict=True)}


def _table(content: str, wanted: Sequence[str]) -> Iterator[Record]:
    lines = content.split("\n")
    skipped, delimiter, header = _find_header(lines, wanted)
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    body = io.StringIO("\n".join(lines[skipped:]))
    reader = csv.reader(body, delimiter=delimiter, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            if list(map(_fold, cells)) == header:
                raise ValueError("it repeats the header")
            if any(map(str.strip, cells)):
                if len(cells) != len(header):
                    raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
                yield number, _folded(list(zip(header, cells, strict=True)))
            number = skipped + reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise ValueError(f"line {number}: {error}") from error


def _find_header(lines: Sequence[str], wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that has all the columns; a title may stand above it."""
    for number, line in enumerate(lines[:_HEADER_WITHIN], start=1):
        for delimiter in ",;\t|":
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            header = list(map(_fold, cells))
            if set(wanted) <= set(header):
                return number, delimiter, header
    first = next((line for line in lines if line.strip()), "")
    raise ValueError(
        f"no header has the columns {', '.join(wanted)} (the file begins {first[:80]!r}); "
        "name yours with --text and --label"
    )


def _examples(records: Sequence[Record], text: str, labels: Sequence[str]) -> list[Example]:
    if not records:
        raise ValueError("it has no rows")
    for name in (text, *labels):
        if not any(_fold(name) in row for _, row in records):
            found = ", ".join(records[0][1])
            raise ValueError(f"no row has {name!r} (found: {found}); see --text and --label")
    ids = [row.get("id") for _, row in records]
    has_ids = all(isinstance(own, str) and own.strip() for own in ids) and len(set(ids)) == len(ids)
    examples = []
    for index, (line, row) in enumerate(records):
        if not (words := _cell(row, text, line)).strip():
            raise ValueError(f"line {line}: {text} is empty")
        own = {name: _cell(row, name, line).strip() or None for name in labels}
        examples.append(Example(_cell(row, "id", line) if has_ids else str(index + 1), words, own))
    return examples


def _cell(row: Mapping[str, Any], name: str, line: int) -> str:
    value = row.get(_fold(name))
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | None):
        raise ValueError(f"line {line}: {name} must be text, not {value!r:.40}")
    try:
        return (value or "").encode().decode()
    except UnicodeError as error:
        raise ValueError(f"line {line}: {name} holds half of a surrogate pair") from error
