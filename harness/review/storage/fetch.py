"""Finding a recorded file again. Whatever is handed out has been checked against its SHA-256."""

import functools
import hashlib
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import HarnessError, UsageError
from harness.identity.files import digest_file
from harness.project.dvc_yaml import is_outside, is_within
from harness.project.lockfile import LOCK_FILE, POINTER_SUFFIX, Lock, parse_pointer, with_parents
from harness.review.storage.dvc_cache import Stores
from harness.review.storage.git import Git


class Fetcher:
    def __init__(self, git: Git, stores: Stores, scratch: Path) -> None:
        self.git, self.stores, self.scratch = git, stores, scratch
        self.corrupt: list[str] = []
        """Objects of DVC's that are not what their names say."""
        self.digest = functools.cache(digest_file)
        self.whereabouts = functools.cache(self._whereabouts)
        self._lock = functools.cache(self._read_lock)
        self._content = functools.cache(self._read)

    def find(
        self, name: str, sha256: str, commit: str | None, *, remote: bool = False
    ) -> Path | None:
        """`commit` has the receipt; None is the working tree."""
        places = self._candidates(name, commit, remote)
        return next((path for _, path in places if self.has_digest(path, sha256)), None)

    def has_digest(self, path: Path, sha256: str) -> bool:
        return path.is_file() and self.digest(path) == sha256

    def _whereabouts(self, name: str, sha256: str, commit: str | None) -> str:
        """A remote is asked whether it has the file, and the file is not downloaded."""
        try:
            for place, path in self._candidates(name, commit, remote=False):
                if self.has_digest(path, sha256):
                    return place
            listed = any(map(self.stores.in_remote, self._hashes(name, commit, remote=True)))
        except HarnessError:
            return "unknown"
        return "remote" if listed else "nowhere"

    def _candidates(
        self, name: str, commit: str | None, remote: bool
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

    def folders(self, name: str, commit: str | None) -> Iterator[Path]:
        """Each version of a folder that DVC has whole, as links. The caller has to check it."""
        for md5, within in self._holding(name, commit):
            listing = self._listing(md5, remote=True) if md5.endswith(".dir") else {}
            files = {
                posixpath.relpath(path, within or "."): self._object(entry, remote=True)
                for path, entry in listing.items()
                if is_within(path, [within or "."])
            }
            if files and all(source and not is_outside(path) for path, source in files.items()):
                folder = Path(tempfile.mkdtemp(dir=self.scratch))
                for path, source in files.items():
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    (folder / path).symlink_to(str(source))
                yield folder

    def _hashes(self, name: str, commit: str | None, *, remote: bool) -> Iterator[str]:
        for md5, within in self._holding(name, commit):
            if not within:
                yield from [] if md5.endswith(".dir") else [md5]
            elif entry := self._listing(md5, remote=remote).get(within):
                yield entry

    def _holding(self, name: str, commit: str | None) -> list[tuple[str, str]]:
        """The MD5 of each entry that may be the path or a folder above it, and the path within."""
        found = list(self._lock(LOCK_FILE, commit).holding(name))
        for above in with_parents(name):
            within, pointer = name.removeprefix(above).lstrip("/"), above + POINTER_SUFFIX
            try:
                outs = parse_pointer(self._content(pointer, commit), pointer)
            except UsageError:
                self.corrupt.append(f"{pointer} at {commit or 'the working tree'}")
            else:
                found += [(out.md5, within) for out in outs if out.md5 and out.path == above]
            if within:
                found += self._lock(f"{above}/{LOCK_FILE}", commit).holding(within)
        return list(dict.fromkeys(found))

    def _listing(self, md5: str, *, remote: bool) -> dict[str, str]:
        path = self._object(md5, remote=remote)
        if (listing := self.stores.listing(path)) is None and path:
            self.corrupt.append(f"DVC's listing {md5}")
        return listing or {}

    def _object(self, md5: str, *, remote: bool) -> Path | None:
        cached = self.stores.cached(md5)
        return self.stores.download(md5, self.scratch) if remote and not cached else cached

    def _read_lock(self, name: str, commit: str | None) -> Lock:
        try:
            return Lock.parse(self._read(name, commit), name)
        except UsageError:
            self.corrupt.append(f"{name} at {commit or 'the working tree'}")
            return Lock({}, {})

    def _read(self, name: str, commit: str | None) -> bytes:
        if commit:
            return self.git.read(commit, name) or b""
        return path.read_bytes() if (path := self.git.root / name).is_file() else b""


@contextmanager
def open_fetcher(git: Git, remote: str | None = None) -> Iterator[Fetcher]:
    with tempfile.TemporaryDirectory(prefix="harness-") as scratch:
        yield Fetcher(git, Stores(git.root, remote), Path(scratch))
