"""The files in a folder that nobody vouches for.

Only what is listed here is ever opened. A name from a manifest or a receipt is looked up in this
list, so it cannot lead out of the folder.
"""

import os
from pathlib import Path

from attrs import define, field

from harness.errors import UsageError
from harness.publish.layout import ADDED_BY_A_HUB, BOM, MANIFEST, RECEIPTS

MOST_ENTRIES = 2_000


@define
class Listing:
    files: dict[str, Path] = field(factory=dict)
    others: list[str] = field(factory=list)
    """Pipes, devices, and links that no download made."""


def is_bundle(folder: Path) -> bool:
    """One that has lost its manifest is still a bundle, and fails as one."""
    has_the_rest = all(os.path.lexists(folder / name) for name in (BOM, RECEIPTS))
    return has_the_rest or os.path.lexists(folder / MANIFEST)


def list_bundle(folder: Path) -> Listing:
    folder, listing, seen = folder.resolve(), Listing(), 0
    waiting = [folder]
    for parent in waiting:
        with os.scandir(parent) as entries:
            for entry in entries:
                path = Path(entry.path)
                if (name := path.relative_to(folder).as_posix()) in ADDED_BY_A_HUB:
                    continue
                if (seen := seen + 1) > MOST_ENTRIES:
                    raise UsageError(f"{folder} has over {MOST_ENTRIES:,} files, as no bundle does")
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(path)
                elif entry.is_file(follow_symlinks=False) or _is_a_blob(folder, path):
                    listing.files[name] = path
                else:
                    listing.others.append(name)
    listing.others.sort()
    return listing


def _is_a_blob(folder: Path, link: Path) -> bool:
    """The hub's cache links REPO/snapshots/COMMIT/* to REPO/blobs, or on to blobs beside REPO."""
    if folder.parent.name != "snapshots":
        return False
    repo, target = folder.parents[1], Path(os.path.realpath(link))
    in_a_store = target.parent == repo / "blobs" or target.parent.parent == repo.parent / "blobs"
    return in_a_store and target.is_file()
