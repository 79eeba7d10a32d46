"""A spot check from its start to its verdict."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from attrs import define, evolve, field, frozen

import harness
from harness.errors import CannotTell, UsageError
from harness.identity.files import digest_file, usable_cores
from harness.identity.packages import describe_packages
from harness.kernels.packages import hide_fla
from harness.models.determinism import arithmetic_of
from harness.pipeline.training_setup import Config
from harness.project.dvc_yaml import Project, receipt_name
from harness.project.layout import SNAPSHOTS
from harness.project.params import flatten
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.review.reading import decode_or_find
from harness.review.report import Report
from harness.review.storage.fetch import open_fetcher
from harness.review.storage.git import Git
from harness.review.storage.history import HistoryEntry
from harness.spot_check import claims, intervals
from harness.spot_check.intervals import Interval
from harness.spot_check.recorded import Recorded
from harness.spot_check.retraining import Retraining

logger = logging.getLogger(__name__)

_PACKAGE = Path(harness.__file__).resolve().parent


@frozen
class Sample:
    count: int
    seed: int


@define
class SpotCheck(Report):
    commit: str = ""
    intervals: int = 0
    replayed: list[Interval] = field(factory=list)
    kept_step: int | None = None


def spot_check(
    project: Project, stage: str, revision: str, choice: Sample | Interval, base: Path | None
) -> SpotCheck:
    with open_fetcher(Git(project.root)) as fetcher:
        report, name = SpotCheck(commit=fetcher.git.require_commit(revision)), receipt_name(stage)
        if (content := fetcher.git.read(report.commit, name)) is None:
            raise UsageError(f"{revision} has no committed receipt of {stage}: commit {name}")
        if isinstance(receipt := decode_or_find(content, name), Finding):
            return evolve(report, findings=[receipt])
        if receipt.stage != stage:
            raise UsageError(f"{name} is the receipt of {receipt.stage}: rename it")
        config = claims.read_config(receipt)
        report.findings += claims.config_differences(receipt, config)
        config = _for_this_machine(config)
        if not report.findings and (changes := claims.runtime_differences(receipt, config)):
            report.remarks += changes
            if not config.runtime.portable:
                report.findings.append(Finding("other-runtime", stage, "runtime"))
        if report.findings:
            return report
        seen = HistoryEntry(receipt, commit=report.commit)
        run = Recorded(config, project, fetcher, seen)
        run.find_outside(base)
        hide_fla()
        with arithmetic_of(config.runtime):
            _retrain(run, choice, fetcher.scratch / "adapter", report)
    report.remarks += _about_this_harness(project, receipt, parted=report.exit_code == 1)
    return report


def _for_this_machine(config: Config) -> Config:
    """The same bits, without the author's memory budget or, if it is portable, their processor."""
    train, runtime = config.train, config.runtime
    if train.memory_gib:
        train = evolve(train, memory_gib=None, gradient_checkpointing=True)
    if runtime.portable:
        device = runtime.device if torch.cuda.is_available() else "cpu"
        runtime = evolve(runtime, device=device, threads=min(runtime.threads, usable_cores()))
    return evolve(config, train=train, runtime=runtime)


def _retrain(run: Recorded, choice: Sample | Interval, scratch: Path, report: SpotCheck) -> None:
    retraining = Retraining(run)
    steps = claims.read_steps(run, len(retraining.rows))
    if isinstance(choice, Sample):
        chosen = intervals.sample(steps.snapshots, choice.count, choice.seed)
    else:
        chosen = intervals.within(steps.snapshots, choice)
    report.intervals, report.kept_step = len(steps.snapshots) - 1, steps.kept
    _record(report, run, retraining.check_start())
    _record(report, run, retraining.check_adapter(steps.kept, scratch))
    with retraining.bound() as usage:
        for first, last in chosen:
            logger.info(f"replay: the interval {first}:{last}")
            if _record(report, run, retraining.replay((first, last), steps, usage)):
                report.replayed.append((first, last))
    if report.replayed:
        usage.require_ran(backward=True)


def _record(report: SpotCheck, run: Recorded, findings: Iterator[Finding]) -> bool:
    """False if a snapshot cannot be had. The other checks go on, for a forger may withhold it."""
    try:
        report.findings += findings
    except CannotTell as error:
        report.add(Report([Finding("withheld", run.receipt.stage, SNAPSHOTS, found=str(error))]))
        return False
    return True


def _about_this_harness(project: Project, receipt: Receipt, *, parted: bool) -> Iterator[Finding]:
    if _PACKAGE.parent == project.root.resolve():
        yield Finding("own-harness", receipt.stage, "harness")
    if parted and not _is_this_harness(receipt):
        yield Finding("other-harness", receipt.stage, "harness")


def _is_this_harness(receipt: Receipt) -> bool:
    """It was installed, or else lay among the run's sources."""
    if installed := flatten(receipt.inputs.runtime).get("packages.harness.sha256"):
        return bool(installed == describe_packages(["harness"])["harness"]["sha256"])
    own = {name: d for name, d in receipt.inputs.sources.items() if name.startswith("harness/")}
    paths = {_PACKAGE.parent / name: sha256 for name, sha256 in own.items()}
    return bool(paths) and all(p.is_file() and digest_file(p) == d for p, d in paths.items())
