"""A score's receipt, with the receipts and files behind it, wherever those lie."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from attrs import field, frozen

from harness.errors import UsageError
from harness.evaluation.metrics import Prediction
from harness.receipts.frozen import gates_of, segments_of
from harness.receipts.graph import LookUp, in_order, walk
from harness.receipts.receipt import Receipt
from harness.receipts.store import adapters_made
from harness.review import scores
from harness.review.storage.history import HistoryEntry

FindFile = Callable[[Receipt, str, str], Path | None]
"""The file that a receipt has under this name, if it is to be had with this SHA-256."""


def cited_by(receipt: Receipt) -> list[str]:
    """A training that was resumed on another runtime also rests on the gates of each segment."""
    earlier = (gate for segment in segments_of(receipt) for gate in gates_of(segment).values())
    return [*receipt.inputs.upstream.values(), *earlier]


def files_read(receipt: Receipt) -> dict[str, str]:
    """The SHA-256 of each. A chat template is among the sources, though it comes with weights."""
    artifacts = receipt.inputs.artifacts.items()
    inside = {name: one["sha256"] for name, one in artifacts if one.get("outside") is not True}
    return receipt.inputs.sources | inside


def chain_of(score: Receipt, find: LookUp) -> dict[str, Receipt]:
    """By id, the nearest first. A receipt that is lost is left out."""
    cited = {id_: one for id_, one in walk(cited_by(score), find, cited_by) if one}
    return {score.id: score} | cited


@frozen(slots=False)
class Evidence:
    """It is an `Archive`, so an audit can trace it."""

    score: Receipt
    receipts: Mapping[str, Receipt]
    find: FindFile
    commits: Mapping[str, str]
    """By a receipt's id, a commit that holds its sources."""
    _rows: dict[str, list[Prediction]] = field(factory=dict, init=False)

    @functools.cached_property
    def ordered(self) -> list[Receipt]:
        return in_order(self.receipts.values())

    @functools.cached_property
    def native(self) -> Receipt:
        """The run that scored the adapter itself. An export cites it, and a server the export."""
        own = (x for x in self.receipts.values() if not (x.export_check or x.server_check))
        return next((one for one in own if scores.is_score(one)), self.score)

    @functools.cached_property
    def training(self) -> Receipt | None:
        adapter = self.native.scoring.adapter
        return next((one for one in self.receipts.values() if adapter in adapters_made(one)), None)

    @property
    def with_code(self) -> list[Receipt]:
        """A command of harness's own runs no code of the project's, so it may have no sources."""
        return [receipt for receipt in self.ordered if receipt.committable_sources]

    @property
    def uncommitted(self) -> list[str]:
        return [receipt.stage for receipt in self.with_code if receipt.id not in self.commits]

    def upstream(self, receipt: Receipt) -> list[Receipt]:
        return self.among(receipt.inputs.upstream.values())

    def among(self, ids: Iterable[str]) -> list[Receipt]:
        return [self.receipts[one] for one in dict.fromkeys(ids) if one in self.receipts]

    def output(self, receipt: Receipt, name: str | None) -> Path | None:
        if name is None or name not in receipt.outputs:
            return None
        return self.find(receipt, name, receipt.outputs[name]["sha256"])

    def predictions(self, receipt: Receipt) -> list[Prediction]:
        """Of the test rows. Empty if they are not at hand, or unreadable, which a check reports."""
        if receipt.id not in self._rows:
            name = scores.predictions_name(receipt, receipt.scoring)
            path = self.output(receipt, name)
            try:
                self._rows[receipt.id] = scores.read_predictions(path, str(name)) if path else []
            except UsageError:
                self._rows[receipt.id] = []
        return self._rows[receipt.id]

    def by_id(self, wanted: str) -> HistoryEntry | None:
        return HistoryEntry(self.receipts[wanted]) if wanted in self.receipts else None

    def containing(self, digest: str) -> list[HistoryEntry]:
        return [HistoryEntry(one) for one in self.ordered if digest in adapters_made(one)]

    def find_code(self, seen: HistoryEntry, likely: str | None) -> tuple[str | None, list[str]]:
        return self.commits.get(seen.receipt.id), []

    def describe(self, commit: str) -> None:
        """A commit's author and date are no part of the evidence."""

    def find_file(self, seen: HistoryEntry, name: str, sha256: str) -> Path | None:
        return self.find(seen.receipt, name, sha256)

    def whereabouts(self, seen: HistoryEntry, name: str, sha256: str) -> str:
        return "bundle" if self.find(seen.receipt, name, sha256) else "left-out"
