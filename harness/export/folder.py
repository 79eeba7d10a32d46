"""An export's folder: replaced only when the new one is whole, and only if it is all ours."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.errors import UsageError, first_few
from harness.export.source import write_json
from harness.identity.artifacts import EXPORT_NOTE
from harness.identity.strict_json import read_object


def require_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file, and an export is a folder")
    note = folder / EXPORT_NOTE
    listed = read_object(note).get("files") if note.is_file() else None
    ours = [EXPORT_NOTE, *listed] if isinstance(listed, list) else []
    if others := sorted(path.name for path in folder.iterdir() if path.name not in ours):
        raise UsageError(
            f"{folder} holds {first_few(others, 3)}, which no export wrote: name an empty folder"
        )


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Beside the folder, so that its files can be renamed into place."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as draft:
        yield Path(draft)


def move_into_place(draft: Path, folder: Path, note: Mapping[str, Any]) -> None:
    write_json(draft / EXPORT_NOTE, {**note, "files": sorted(x.name for x in draft.iterdir())})
    require_replaceable(folder)
    folder.mkdir(exist_ok=True)
    # The note leaves last and comes first, so that a folder left by a crash is still replaceable.
    for old in sorted(folder.iterdir(), key=lambda path: path.name == EXPORT_NOTE):
        shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
    for new in sorted(draft.iterdir(), key=lambda path: path.name != EXPORT_NOTE):
        shutil.move(new, folder / new.name)
