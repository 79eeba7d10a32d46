"""Where a bundle or a page may be written. Only what harness wrote is ever replaced."""

import shutil
from pathlib import Path

from harness.errors import UsageError, first_few
from harness.identity.files import digest_file, open_regular
from harness.project.dvc_yaml import RECEIPTS, Project, is_within
from harness.publish.layout import MANIFEST, SIGNATURE
from harness.publish.listing import is_bundle, list_bundle
from harness.publish.manifest import ManifestChanged, read_manifest

_OUR_PAGE = b'<meta name="generator" content="harness">'


def require_place_for_page(project: Project, page: Path) -> None:
    if page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page} is to be a page: give a name that ends in .html")
    _require_apart(project, page.resolve())
    if page.exists():
        with open_regular(page) as stream:
            if _OUR_PAGE not in stream.read(1024):
                raise UsageError(f"{page} is not a page that harness wrote: give another name")


def require_place_for_bundle(project: Project, folder: Path) -> None:
    _require_apart(project, folder)
    _replaceable_files(folder)


def _require_apart(project: Project, path: Path) -> None:
    """A new file would change the digest of a bundle, or of a stage's folder."""
    inside, stages = project.relative(path), project.stages.values()
    if is_within(inside, [RECEIPTS, *(x for stage in stages for x in (*stage.outs, *stage.deps))]):
        raise UsageError(f"{inside} is among the receipts or a stage's files: write it elsewhere")
    if outer := next(filter(is_bundle, path.parents), None):
        raise UsageError(f"{path.name} would change the bundle {outer}: write it elsewhere")


def _replaceable_files(folder: Path) -> list[Path]:
    """Those of an earlier bundle, as they were written. An edited card is the user's work."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file, and a bundle is a folder")
    listing, ours = list_bundle(folder), set[str]()
    try:
        if MANIFEST in listing.files:
            listed = read_manifest(listing.files[MANIFEST]).files
            here = listed.keys() & listing.files.keys()
            ours = {x for x in here if digest_file(listing.files[x]) == listed[x]}
            ours |= {MANIFEST, SIGNATURE}
    except ManifestChanged as error:
        raise UsageError(f"{error}, so {folder} is not replaced: name an empty folder") from error
    if others := sorted({*listing.files, *listing.others} - ours):
        raise UsageError(
            f"{folder} holds {first_few(others, 3)}, which no bundle wrote as it is: "
            "move that away, or name an empty folder"
        )
    return list(listing.files.values())


def move_into_place(draft: Path, folder: Path) -> list[str]:
    """The manifest leaves last and comes first, so a folder left by a crash can be replaced."""
    files = list_bundle(draft).files
    if blocked := [name for name in files if (folder / name).is_dir()]:
        raise UsageError(f"{folder / blocked[0]} is a folder, where the bundle has a file")
    for old in sorted(_replaceable_files(folder), key=lambda path: path.name == MANIFEST):
        old.unlink()
    for name in sorted(files, key=lambda name: name != MANIFEST):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(files[name], folder / name)
    return sorted(files)
