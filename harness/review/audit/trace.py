"""What an audit comes to. The fields of these values are the keys of `harness audit --json`."""

from typing import Any

from attrs import field, frozen

from harness.receipts.results import Result, Score, ValidationResults
from harness.receipts.serving import ExportCheck, ServerCheck
from harness.review.storage.git import Commit

Statuses = dict[str, Any]
"""By gate."""


@frozen(kw_only=True)
class RunSummary(Result):
    stage: str
    id: str
    verdict: str
    adapter: str | None
    adapter_observed: bool
    """False if the adapter was only declared as an input."""
    scores: dict[str, Score]
    validation: dict[str, Score]
    metrics: dict[str, Any]
    gated: bool | None
    """None if a receipt is lost that may have been a gate's."""
    current: bool
    kept: bool
    commit: str | None
    date: str | None
    experiment: str | None
    export_check: ExportCheck | None = None
    server_check: ServerCheck | None = None


@frozen
class RunName:
    stage: str
    id: str


@frozen
class CitedGate:
    id: str
    statuses: Statuses


@frozen
class SegmentSummary:
    first: int
    last: int
    runtime: dict[str, Any]
    backends: dict[str, Any]
    gates: dict[str, CitedGate]


@frozen(kw_only=True)
class Training(Result):
    runtime: dict[str, Any]
    gates: dict[str, CitedGate]
    segments: list[SegmentSummary] = field(metadata={"key": "stretches"})
    portable: int | None = None
    """The version of its portable arithmetic."""
    steps: int | None = None
    validation: ValidationResults | None = None
    chosen_on: list[str] | None = None
    """The run's splits, of `test` and `validation`, whose rows chose the adapter."""


@frozen
class DoubtfulRows:
    stage: str
    kind: str
    where: str
    rows: int


@frozen
class Artifact:
    sha256: str
    at: str


@frozen(kw_only=True)
class Ancestor(RunName):
    verdict: str
    upstream: dict[str, str]
    runtime: dict[str, Any]
    sources: int
    imports: str | None
    code: str | None
    """A commit that holds its sources."""
    artifacts: dict[str, Artifact]


@frozen(kw_only=True)
class Trace(RunSummary):
    made_by: RunName | None
    base: dict[str, Any]
    trained_on: str | None
    """`nf4`, if the run's adapter says that it was trained on its base in that format."""
    data: dict[str, Any]
    names: dict[str, str]
    commands: dict[str, list[str]]
    settings: dict[str, dict[str, Any]]
    runtime: dict[str, Any]
    families: dict[str, str]
    """The model's family, by the stage that names one."""
    backends: dict[str, dict[str, Any]]
    gates: dict[str, Statuses]
    gate_ids: dict[str, str]
    training: Training | None
    format: dict[str, Any]
    doubtful_rows: list[DoubtfulRows]
    code: Commit | None
    recorded_in: Commit | None
    lineage: list[Ancestor]
    """The run and all that it rests on, in the order of the stages."""


@frozen
class Spread:
    mean: float
    stdev: float
    min: float
    max: float


@frozen(kw_only=True)
class SeedGroup(Result):
    stage: str
    runs: list[str]
    seeds: dict[str, list[Any]]
    params: dict[str, Any]
    figures: dict[str, Spread]
