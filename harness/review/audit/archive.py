"""Where an audit finds receipts, files and commits: in a project here, or in a bundle."""

from pathlib import Path
from typing import Protocol

from attrs import frozen

from harness.review.storage.fetch import Fetcher
from harness.review.storage.git import Commit
from harness.review.storage.history import History, HistoryEntry


class Receipts(Protocol):
    def by_id(self, wanted: str) -> HistoryEntry | None: ...

    def containing(self, digest: str) -> list[HistoryEntry]: ...


class Archive(Receipts, Protocol):
    def find_code(self, seen: HistoryEntry, likely: str | None) -> tuple[str | None, list[str]]:
        """A commit that holds the receipt's sources; or else None, and those that none holds."""

    def describe(self, commit: str) -> Commit | None: ...

    def find_file(self, seen: HistoryEntry, name: str, sha256: str) -> Path | None: ...

    def whereabouts(self, seen: HistoryEntry, name: str, sha256: str) -> str: ...


@frozen
class ProjectArchive:
    history: History
    fetcher: Fetcher

    def by_id(self, wanted: str) -> HistoryEntry | None:
        return self.history.by_id(wanted)

    def containing(self, digest: str) -> list[HistoryEntry]:
        return self.history.containing(digest)

    def find_code(self, seen: HistoryEntry, likely: str | None) -> tuple[str | None, list[str]]:
        git = self.history.git
        return git.find_commit(seen.receipt.committable_sources, [likely or git.head, seen.commit])

    def describe(self, commit: str) -> Commit | None:
        return self.history.git.describe(commit)

    def find_file(self, seen: HistoryEntry, name: str, sha256: str) -> Path | None:
        return self.fetcher.find(name, sha256, seen.commit)

    def whereabouts(self, seen: HistoryEntry, name: str, sha256: str) -> str:
        return self.fetcher.whereabouts(name, sha256, None if seen.current else seen.commit)
