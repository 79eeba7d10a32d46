"""The note by which an export's folder is known."""

import contextlib
from pathlib import Path

from harness.errors import UsageError
from harness.identity.strict_json import read_object

EXPORT_NOTE = "export.json"
_KEYS = {"version", "format", "quantize", "adapter", "files"}


def exported_files(folder: Path) -> list[str]:
    """Empty unless it is an export: a user may have a file of the note's name."""
    with contextlib.suppress(UsageError, OSError):
        note = read_object(folder / EXPORT_NOTE)
        if note.keys() >= _KEYS and isinstance(note["files"], list):
            return [EXPORT_NOTE, *note["files"]]
    return []
