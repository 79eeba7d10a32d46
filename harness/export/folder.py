"""An export's folder: replaced only by an export that passed, and only if it is all ours."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import UsageError, first_few
from harness.identity.export import EXPORT_NOTE, exported_files


def require_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file, and an export is a folder")
    ours = exported_files(folder)
    if others := sorted(x.name for x in folder.iterdir() if x.name not in ours or x.is_dir()):
        raise UsageError(
            f"{folder} holds {first_few(others, 3)}, which no export wrote: name an empty folder"
        )


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Beside the folder, so that its files can be renamed into place."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as draft:
        yield Path(draft)


def move_into_place(draft: Path, folder: Path) -> None:
    require_replaceable(folder)
    folder.mkdir(exist_ok=True)
    # The note leaves last and comes first, so that a folder left by a crash is still replaceable.
    for old in sorted(folder.iterdir(), key=lambda path: path.name == EXPORT_NOTE):
        old.unlink()
    for new in sorted(draft.iterdir(), key=lambda path: path.name != EXPORT_NOTE):
        shutil.move(new, folder / new.name)
