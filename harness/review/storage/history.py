"""Every receipt that the project has had: in the tree, kept, and under any git ref."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path

from attrs import define, field, frozen

from harness.errors import UsageError
from harness.identity.files import read_limited
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.receipts.codec import MAX_RECEIPT_BYTES
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.receipts.store import KEPT, current_paths, kept_paths
from harness.review.reading import decode_or_find
from harness.review.report import Report
from harness.review.scores import OF_OUR_STAGES, is_score
from harness.review.storage.git import Change, Git

DIGEST_PREFIX = re.compile(r"(?:sha256:)?([0-9a-f]{6,64})", re.IGNORECASE)
_OWN_ID = re.compile(rb'"id"\s*:\s*"([0-9a-f]{64})"')


@define
class HistoryEntry:
    """One receipt, and where it was seen."""

    receipt: Receipt
    current: bool = False
    kept: bool = False
    commit: str | None = None
    """The earliest that has it."""
    date: str | None = None
    experiment: str | None = None


@frozen
class Searched:
    """How many receipts were seen in each place, and under how many refs."""

    current: int
    kept: int
    in_git: int
    refs: int
    experiments: int


def _searchable(content: bytes) -> bytes:
    """UTF-16 would hide every digest from a search of the bytes."""
    if 0 in content[:4]:
        with contextlib.suppress(UnicodeError):
            return content.decode(json.detect_encoding(content)).encode()
    return content


@define
class _Text:
    content: bytes = field(converter=_searchable)
    path: str
    change: Change | None
    read: Receipt | Finding | None = None


class History:
    """Receipts are decoded only when their bytes hold what is being looked for."""

    def __init__(self, project: Project, report: Report, more: Iterable[Path] = ()) -> None:
        self.git = git = Git(project.root)
        self.report = report
        self._experiments = {oid: ref.split("/", 4)[4] for ref, oid in git.experiments.items()}
        self._texts: list[_Text] = []
        for path in (*current_paths(project), *kept_paths(project), *more):
            name = project.relative(path)
            try:
                self._texts.append(_Text(read_limited(path, MAX_RECEIPT_BYTES), name, None))
            except UsageError as error:
                report.findings.append(Finding("unreadable", path.stem, name, found=str(error)))
            else:
                self._decode(self._texts[-1])
        if git.problem:
            report.remarks.append(Finding("no-history", "", "git", found=git.problem))
        if git.shallow:
            report.remarks.append(Finding("shallow", "", "git"))
        first = {c.blob: c for c in git.changes([RECEIPTS]) if c.path.endswith(".json")}
        self._texts += [_Text(body, first[oid].path, first[oid]) for oid, body in git.blobs(first)]

    def containing(self, digest: str) -> list[HistoryEntry]:
        """Newest first."""
        return self._entries(text for text in self._texts if digest.encode() in text.content)

    def scores(self) -> list[HistoryEntry]:
        """Newest first. Those of the bundled stages that score nothing are not decoded."""
        ours = [b'"%s":' % key.encode() for key in OF_OUR_STAGES]
        likely = (
            text
            for text in self._texts
            if b'"scores"' in text.content
            or b'"metrics"' in text.content
            or b'"server_check"' in text.content
            or not any(key in text.content for key in ours)
        )
        return [seen for seen in self._entries(likely) if is_score(seen.receipt)]

    def by_id(self, wanted: str) -> HistoryEntry | None:
        entries = self._entries(self._by_claimed_id.get(wanted, ()))
        return next((seen for seen in entries if seen.receipt.id == wanted), None)

    def receipt(self, wanted: str) -> Receipt | None:
        return seen.receipt if (seen := self.by_id(wanted)) else None

    def expand(self, prefix: str) -> str | None:
        """The one digest that starts so."""
        pattern = re.compile(rb'"(%s[0-9a-f]{%d})"' % (prefix.encode(), 64 - len(prefix)))
        found = sorted({d.decode() for text in self._texts for d in pattern.findall(text.content)})
        if len(found) > 1:
            raise UsageError(f"{prefix} is ambiguous: it starts {', '.join(found[:5])}")
        return found[0] if found else None

    def searched(self) -> Searched:
        in_git = [text.change for text in self._texts if text.change]
        kept = sum(text.path.startswith(KEPT) for text in self._texts if not text.change)
        current = len(self._texts) - len(in_git) - kept
        return Searched(current, kept, len(in_git), len(self.git.refs), len(self._experiments))

    @functools.cached_property
    def _by_claimed_id(self) -> dict[str, list[_Text]]:
        texts: dict[str, list[_Text]] = {}
        for text in self._texts:
            for claimed in _OWN_ID.findall(text.content):
                texts.setdefault(claimed.decode(), []).append(text)
        return texts

    def _entries(self, texts: Iterable[_Text]) -> list[HistoryEntry]:
        entries: dict[str, HistoryEntry] = {}
        for text in texts:
            if isinstance(receipt := self._decode(text), Finding):
                continue
            seen = entries.setdefault(receipt.id, HistoryEntry(receipt))
            if text.change:
                seen.commit, seen.date = text.change.commit, text.change.date
                seen.experiment = self._experiments.get(seen.commit)
            elif text.path.startswith(KEPT):
                seen.kept = True
            else:
                seen.current = True
        return list(entries.values())

    def _decode(self, text: _Text) -> Receipt | Finding:
        if text.read is None:
            text.read = decode_or_find(text.content, text.path)
            if isinstance(text.read, Finding) and text.change:  # history cannot be mended
                text.read.details["side"] = text.change.commit[:8]
                self.report.remarks.append(text.read)
            elif isinstance(text.read, Finding):
                self.report.findings.append(text.read)
        return text.read
