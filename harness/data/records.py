"""The records of a data file, in any of its formats. A fault is a ValueError that says where."""

import codecs
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from harness.data.tables import TWICE, NoSuchColumn, Record, by_name, fold, read_table

logger = logging.getLogger(__name__)

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive: save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "a workbook: save the sheet as CSV UTF-8",
    b"\x1f\x8b": "compressed with gzip: unpack it",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STAGE_FIELDS = {"id", "text", "labels"}
# Sound files have such lines: in GBK, 女 has the bytes of Ů, and 谢谢 those of лл.
_BY_CHANCE = re.compile(r"[\0-\x7f]*(?:[\u0100-\u07ff][\0-\x7f]*){1,9}")

# Labels are text, so a number stays as it is written.
parse_json = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=by_name).decode


def read_records(path: Path, columns: Sequence[str], encoding: str | None) -> Iterator[Record]:
    """`columns` are those needed, the text's first; `id` comes with them where there is one."""
    with path.open("rb") as stream:
        start = stream.read(32)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return _parquet(path, columns)
    for mark, what in _NOT_TEXT.items():
        if start.startswith(mark):
            raise ValueError(f"it is {what}")
    text = _open_text(path, encoding)
    begins = "".join(text.read(4096).split())
    text.seek(0)
    if path.suffix.lower() not in _JSON_SUFFIXES and not begins.startswith(("{", "[{")):
        return read_table(text, columns, str(path))
    rows = _json_array(text.read()) if begins.startswith(("[{", "[]")) else _json_lines(text)
    heads = {fold(name) for name in columns[1:]}
    return ((where, _with_labels_lifted(row, heads)) for where, row in rows)


def _open_text(path: Path, encoding: str | None) -> TextIO:
    """`encoding` is only for what is not Unicode: a train file may need it, and its test not."""
    raw = path.read_bytes()
    marked = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    name = marked or "utf-8"
    fault = _first_fault(raw, name)
    if fault and encoding and not marked:
        name, fault = encoding, _first_fault(raw, encoding)
        _require_one_encoding(raw, encoding, str(path))
    if fault:
        raise ValueError(
            f"{fault}: save the file as UTF-8, "
            "or in a pipeline set data.encoding (cp1252 for most files from Windows)"
        )
    return io.TextIOWrapper(io.BytesIO(raw), encoding=name)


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


def _first_fault(raw: bytes, encoding: str) -> str | None:
    cause = "holds a NUL, as UTF-16 without a byte-order mark does"
    try:
        before, nul, _ = raw.decode(encoding).partition("\0")
        if not nul:
            return None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        cause = f"is not {encoding.upper().removesuffix('-SIG')} text"
    except LookupError as error:
        raise ValueError(f"data.encoding: {encoding!r} is no text encoding") from error
    breaks = before.count("\n") + before.count("\r") - before.count("\r\n")
    return f"line {breaks + 1} {cause}"


def _json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = parse_json(line)
            if not isinstance(row, dict):
                raise ValueError(f"it begins {line.strip()[:20]!r}")
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"line {number} is not one JSON object ({getattr(error, 'msg', error)}): "
                "give one object a line, or one array of objects"
            ) from error
        yield f"line {number}", row


def _json_array(content: str) -> Iterator[Record]:
    try:
        rows = parse_json(content)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{where}: this is not JSON ({error.msg})") from error
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, dict):
            raise ValueError(f"row {number} of the array is not an object")
        yield f"row {number}", row


def _with_labels_lifted(row: dict[str, Any], heads: set[str]) -> dict[str, Any]:
    """The data stage nests its labels. A row's own field comes before one that is nested."""
    nested = row.get("labels")
    if not isinstance(nested, dict):
        return row
    lifted = nested | row | {"labels": nested.get("labels", nested)}
    if row.keys() == _STAGE_FIELDS:  # where the row's own `id` or `text` is no label
        lifted |= dict.fromkeys(heads & nested.keys() & {"id", "text"}, TWICE)
    return lifted


def _parquet(path: Path, columns: Sequence[str]) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise ValueError(f"Parquet needs pyarrow, from the `train` extra ({error})") from error
    try:
        with parquet.ParquetFile(path) as file:
            names = _columns_to_read(file.schema_arrow.names, columns)
            batches = file.iter_batches(batch_size=4096, columns=names, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"row {number}", by_name(list(row.items()))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"it cannot be read as Parquet: {' '.join(str(error).split())}") from error


def _columns_to_read(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    folded = [fold(name) for name in names]
    for column in columns:
        if fold(column) not in folded:
            raise NoSuchColumn(f"it has no column {column!r} (found: {', '.join(names)})")
        if folded.count(fold(column)) > 1:
            raise ValueError(f"it has {column!r} twice")
    wanted = {"id", *map(fold, columns)}
    return [name for name in names if fold(name) in wanted]
