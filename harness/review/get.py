"""Bringing an artifact back by its digest."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from harness.errors import CannotTell, HarnessError, UsageError
from harness.identity.files import digest_file
from harness.receipts.codec import encode
from harness.receipts.project import Project
from harness.receipts.receipt import Receipt
from harness.review.fetch import Fetcher, open_fetcher
from harness.review.history import DIGEST_PREFIX, History, Sighting
from harness.review.lock import LOCK_FILE, md5_of
from harness.review.reading import files_of
from harness.review.report import Report

Wanted = dict[str, tuple[str, str]]
"""The recorded name and SHA-256 of each file, by its path below the target."""


def get(project: Project, given: str, target: Path, remote: str | None) -> tuple[str, Wanted]:
    """Gives the whole digest and what was written. Nothing is written unless all of it checks."""
    prefix = DIGEST_PREFIX.fullmatch(given)
    if not prefix:
        raise UsageError(f"{given} is not six or more hex digits of a digest")
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"{target} exists: name a path that does not")
    history = History.read(project, Report())
    digest = history.expand(prefix[1].lower())
    sightings = history.containing(digest) if digest else []
    offers = [(seen, wanted) for seen in sightings if (wanted := _files(seen.receipt, str(digest)))]
    if not digest or not offers:
        shallow = "; this clone is shallow" if history.is_partial() else ""
        raise CannotTell(f"no receipt names an artifact with the digest {given}{shallow}")
    # The run that wrote a folder knows all of its files.
    offers.sort(key=lambda offer: -len(offer[1]))
    with open_fetcher(history.git, remote) as fetcher:
        for seen, wanted in offers:
            paths = {within: locate(fetcher, seen, *file) for within, file in wanted.items()}
            if found := {
                within: path for within, path in paths.items() if all(paths.values()) and path
            }:
                _copy(found, wanted, target)
                return digest, wanted
        if fetcher.corrupt:
            raise HarnessError(f"{fetcher.corrupt[0]} is corrupt: it does not match its receipt")
    missing = next(wanted[within][0] for within, path in paths.items() if not path)
    raise CannotTell(f"{missing} with that digest is not in the tree, git, DVC's cache or remote")


def locate(fetcher: Fetcher, seen: Sighting, name: str, sha256: str) -> Path | None:
    for commit in _lock_commits(fetcher, seen):
        if found := fetcher.find(name, sha256, commit, remote=True):
            return found[1]
    # A kept receipt outlives the dvc.lock that gave the MD5.
    cached = fetcher.stores.everything_cached()
    return next((path for path in cached if fetcher.digest(path) == sha256), None)


def _lock_commits(fetcher: Fetcher, seen: Sighting) -> Iterator[str | None]:
    yield None if seen.current else seen.commit
    if not fetcher.git.problem:
        versions = {change.blob: change.commit for change in fetcher.git.changes([LOCK_FILE])}
        own = md5_of(encode(seen.receipt)).encode()
        yield from (versions[oid] for oid, lock in fetcher.git.blobs(versions) if own in lock)


def _files(receipt: Receipt, digest: str) -> Wanted:
    files = {name: {"sha256": sha256} for name, sha256 in receipt.inputs.sources.items()}
    recorded = {**files, **files_of(receipt)}
    for name, digests in recorded.items():
        if digest in (digests["sha256"], digests.get("weights")):
            return {"": (name, digests["sha256"])}
        if digest == digests.get("adapter"):
            folder = PurePosixPath(name).parent
            return {
                PurePosixPath(other).name: (other, recorded[other]["sha256"])
                for other in recorded
                if PurePosixPath(other).parent == folder
            }
    return {}


def _copy(paths: dict[str, Path], wanted: Wanted, target: Path) -> None:
    if "" in paths and target.is_dir():
        raise UsageError(f"{target} is a folder, and that digest is a file's: name a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".harness-") as scratch:
        draft = Path(scratch) / "draft"
        for within, path in paths.items():
            (draft / within).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, draft / within)
            if digest_file(draft / within) != wanted[within][1]:
                raise HarnessError(f"{wanted[within][0]} changed while it was copied")
        draft.replace(target)
