"""A score's evidence as it lies in a project, and whether it holds there."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from attrs import frozen

from harness.errors import UsageError, first_few
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.publish.chain import Checked, check_chain
from harness.publish.evidence import Evidence, chain_of
from harness.receipts.checks import check_verdict
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.review.audit.lineage import summarise
from harness.review.audit.search import resolve
from harness.review.audit.trace import RunSummary
from harness.review.diff.sides import Side
from harness.review.report import Report
from harness.review.scores import is_score
from harness.review.storage.fetch import Fetcher, open_fetcher
from harness.review.storage.history import History, HistoryEntry
from harness.review.verify.tree import verify

SCORE = f"{RECEIPTS}/evaluate.json"


class NoSuchScore(UsageError):
    """The target is not what any receipt scored. The findings say why."""

    def __init__(self, report: Report) -> None:
        super().__init__("no score was found")
        self.report = report


@frozen
class Scored:
    project: Project
    history: History
    fetcher: Fetcher
    seen: HistoryEntry

    def evidence(self) -> Evidence:
        def find(receipt: Receipt, name: str, sha256: str) -> Path | None:
            seen = self.history.by_id(receipt.id)
            commit = seen.commit if seen and not seen.current else None
            return self.fetcher.find(name, sha256, commit)

        chain = chain_of(self.seen.receipt, self.history.receipt)
        return Evidence(self.seen.receipt, chain, find, self._commits(chain))

    def check_receipts(self) -> Checked:
        return check_chain(self.evidence(), Checked())

    def check(self, *, allow_missing: bool = False, allow_stale: bool = False) -> Checked:
        """A current score is held to the tree as well. An earlier one has only its receipts."""
        checked = self.check_receipts()
        if self.seen.current and (evidence := checked.evidence):
            _, tree = verify(self.project, allow_missing=allow_missing, allow_stale=allow_stale)
            stages = {"", *(receipt.stage for receipt in evidence.ordered)}
            stages |= {stage for one in evidence.ordered for stage in one.inputs.upstream}
            checked.add(Report([finding for finding in tree.findings if finding.stage in stages]))
        return checked

    def served(self) -> list[RunSummary]:
        """The exports of this score, and the checks of servers that rest on it."""
        found: dict[str, HistoryEntry] = {}
        waiting = [self.seen.receipt.id]
        for cited in waiting:
            for seen in self.history.containing(cited):
                run = seen.receipt
                rests_on_it = cited in run.inputs.upstream.values() and run.id not in found
                if rests_on_it and (run.export_check or run.server_check):
                    found[run.id] = seen
                    waiting.append(run.id)
        return [summarise(seen, self.history.receipt) for seen in found.values()]

    def _commits(self, chain: Mapping[str, Receipt]) -> dict[str, str]:
        """Never HEAD for being HEAD, or each new commit would change a bundle's bytes."""
        git = self.history.git
        scope = "HEAD" if self.seen.current else "--all"
        found = {id_: git.find_commit(x.committable_sources, [], scope) for id_, x in chain.items()}
        return {id_: commit for id_, (commit, _) in found.items() if commit}


@contextmanager
def open_score(project: Project, target: str | None) -> Iterator[Scored]:
    """`target` is anything that an audit takes. By default it is the pipeline's own score."""
    history = History(project, Report())
    history.report = report = Report()  # a bad receipt of another run is no concern of this one
    if target is None and (project.root / SCORE).exists():
        target = str(project.root / SCORE)
    runs: list[HistoryEntry]
    if target is None:
        runs, users = [], [seen for seen in history.scores() if seen.current]
    else:
        runs, users = resolve(project, history, target)
    if report.findings:
        raise NoSuchScore(report)
    with open_fetcher(history.git) as fetcher:
        yield Scored(project, history, fetcher, _choose(runs, users, target))


def check_side(history: History, side: Side) -> Checked | None:
    """The score on one side of a diff: the pipeline's, or else its only one."""
    scores = [receipt for receipt in side.receipts.values() if is_score(receipt)]
    scores = [receipt for receipt in scores if receipt.stage == Path(SCORE).stem] or scores
    if len(scores) != 1:
        return None
    own = {one.id: one for one in side.receipts.values()}
    chain = chain_of(scores[0], lambda cited: own.get(cited) or history.receipt(cited))
    evidence = Evidence(scores[0], chain, lambda _, name, sha256: side.path(name, sha256), {})
    checked = check_chain(evidence, Checked())
    checked.findings += () if side.single else _replaced(evidence, side)
    checked.remarks[:] = [one for one in checked.remarks if one.kind != "uncommitted"]  # not sought
    for finding in (*checked.findings, *checked.remarks):
        finding.details["side"] = side.label
    return checked


def _replaced(evidence: Evidence, side: Side) -> Iterator[Finding]:
    """History may hold a score's chain, while this side has since failed or trained anew."""
    for stage, cited in evidence.score.inputs.upstream.items():
        if (own := side.receipts.get(stage)) is None or own.id != cited:
            yield Finding("upstream", evidence.score.stage, stage, cited, own and own.id)
            yield from check_verdict(own) if own else ()


def _choose(
    runs: list[HistoryEntry], users: list[HistoryEntry], target: str | None
) -> HistoryEntry:
    """An adapter stands for its own score, and not for that of an export or a server."""
    native = [x for x in users if not (x.receipt.export_check or x.receipt.server_check)]
    scores = [seen for seen in runs if is_score(seen.receipt)] or native
    scores = [seen for seen in scores if seen.current] or scores
    scores = [seen for seen in scores if seen.receipt.stage == Path(SCORE).stem] or scores
    if len(by_id := {seen.receipt.id: seen for seen in scores}) == 1:
        return scores[0]
    if not scores:
        raise UsageError(f"{target or 'this project'} has no score: run `dvc repro` first")
    listed = first_few([f"{seen.receipt.stage} {id_[:8]}" for id_, seen in by_id.items()], 5)
    raise UsageError(f"there are several scores, so name one by its id or receipt: {listed}")
