"""Finding a recorded file again. Whatever is handed out has been checked against its SHA-256."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from attrs import define, field

from harness.errors import HarnessError, UsageError
from harness.identity.files import digest_file
from harness.review.git import Git
from harness.review.lock import LOCK_FILE, Lock
from harness.review.stores import Stores


@define(slots=False)
class Fetcher:
    git: Git
    stores: Stores
    scratch: Path
    digest: Callable[[Path], str] = field(factory=lambda: functools.cache(digest_file))
    corrupt: list[str] = field(factory=list)
    """Objects of DVC's that are not what their names say."""
    _places: dict[tuple[str, str, str | None], str] = field(factory=dict)
    _locks: dict[str | None, Lock] = field(factory=dict)

    def find(
        self, name: str, sha256: str, commit: str | None, *, remote: bool = False
    ) -> tuple[str, Path] | None:
        """Where it is, and a path to read. `commit` has the receipt; None is the working tree."""
        for place, path in self._candidates(name, sha256, commit, remote):
            if path.is_file() and self.digest(path) == sha256:
                return place, path
        return None

    def path(self, name: str, sha256: str, commit: str | None) -> Path | None:
        found = self.find(name, sha256, commit)
        return found[1] if found else None

    def whereabouts(self, name: str, sha256: str, commit: str | None) -> str:
        """A remote is asked whether it has the file, and the file is not downloaded."""
        if (key := (name, sha256, commit)) not in self._places:
            self._places[key] = self._place(*key)
        return self._places[key]

    def _place(self, name: str, sha256: str, commit: str | None) -> str:
        try:
            if found := self.find(name, sha256, commit):
                return found[0]
            listed = any(map(self.stores.in_remote, self._hashes(name, commit, remote=True)))
        except HarnessError:
            return "unknown"
        return "remote" if listed else "nowhere"

    def _candidates(
        self, name: str, sha256: str, commit: str | None, remote: bool
    ) -> Iterator[tuple[str, Path]]:
        yield "tree", self.git.root / name
        revision = commit or self.git.head
        if revision and (content := self.git.read(revision, name)) is not None:
            copy = self.scratch / hashlib.sha256(content).hexdigest()
            copy.write_bytes(content)
            yield "git", copy
        for md5 in self._hashes(name, commit, remote=remote):
            if cached := self.stores.cached(md5):
                yield "cache", cached
                self.corrupt.append(f"{name} in DVC's cache")
            if remote and (downloaded := self.stores.download(md5, self.scratch)):
                yield "remote", downloaded
                self.corrupt.append(f"{name} in DVC's remote")

    def _hashes(self, name: str, commit: str | None, *, remote: bool) -> Iterator[str]:
        for md5, within in dict.fromkeys(self._lock(commit).holding(name)):
            if not within:
                yield md5
                continue
            found = self._listed(self.stores.cached(md5), within)
            if not found and remote:
                found = self._listed(self.stores.download(md5, self.scratch), within)
            yield from found

    def _listed(self, listing: Path | None, within: str) -> list[str]:
        try:
            entries = json.loads(listing.read_bytes()) if listing else []
            return [str(entry["md5"]) for entry in entries if entry["relpath"] == within]
        except (ValueError, KeyError, TypeError):
            self.corrupt.append(f"DVC's listing of the folder of {within}")
            return []

    def _lock(self, commit: str | None) -> Lock:
        if commit not in self._locks:
            path = self.git.root / LOCK_FILE
            if commit:
                content = self.git.read(commit, LOCK_FILE)
            else:
                content = path.read_bytes() if path.is_file() else None
            try:
                self._locks[commit] = Lock.parse(content or b"")
            except UsageError:
                self.corrupt.append(f"{LOCK_FILE} at {commit or 'the working tree'}")
                self._locks[commit] = Lock({}, {})
        return self._locks[commit]


@contextmanager
def open_fetcher(git: Git, remote: str | None = None) -> Iterator[Fetcher]:
    with tempfile.TemporaryDirectory(prefix="harness-") as scratch:
        yield Fetcher(git, Stores(git.root, remote), Path(scratch))
