"""The receipt as a value, and the in-toto statement that it stands for."""

import functools
from typing import Any, Literal

from attrs import asdict, field, frozen

from harness.identity.canonical import digest_value
from harness.project.dvc_yaml import is_within
from harness.receipts.results import GateResults, ScoreResults, TrainingResults
from harness.receipts.serving import ExportCheck, ServerCheck

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:harness:receipt:v1"

RESULTS_SUBJECT = "#results"
"""in-toto wants a subject, so a run that wrote no file attests to its own results."""

Verdict = Literal["pass", "fail"]
Digests = dict[str, str]


@frozen
class Inputs:
    command: list[str] = field(factory=list)
    sources: dict[str, str] = field(factory=dict)
    params: dict[str, Any] = field(factory=dict)
    config: dict[str, Any] = field(factory=dict)
    artifacts: dict[str, dict[str, Any]] = field(factory=dict)
    """By project-relative path; an outside input is named by its role, with `outside: true`."""
    runtime: dict[str, Any] = field(factory=dict)
    upstream: dict[str, str] = field(factory=dict)
    declaration: dict[str, Any] = field(factory=dict)
    """How the run was declared: see `Declaration.describe`."""

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self, recurse=False)
        if not self.declaration:
            del fields["declaration"]
        return fields


@frozen(slots=False)
class Receipt:
    stage: str
    verdict: Verdict
    inputs: Inputs
    outputs: dict[str, Digests]
    results: dict[str, Any]
    dvc: dict[str, str] = field(factory=dict)
    """The hash by which DVC knows each out, and each input that it tracks: see `dvc_hashes`."""
    omitted: dict[str, list[str]] = field(factory=dict)
    """The names of `code`, `files` and `metrics` that had a part in the run, and no record."""

    @functools.cached_property
    def input_id(self) -> str:
        return digest_value(self.inputs.as_json())

    @functools.cached_property
    def id(self) -> str:
        return digest_value(self.statement())

    @functools.cached_property
    def gating(self) -> GateResults:
        return GateResults.read(self.results)

    @functools.cached_property
    def training(self) -> TrainingResults:
        return TrainingResults.read(self.results)

    @functools.cached_property
    def scoring(self) -> ScoreResults:
        return ScoreResults.read(self.results)

    @functools.cached_property
    def export_check(self) -> ExportCheck | None:
        found = self.results.get("export_check")
        return ExportCheck.read(found) if isinstance(found, dict) else None

    @functools.cached_property
    def server_check(self) -> ServerCheck | None:
        found = self.results.get("server_check")
        return ServerCheck.read(found) if isinstance(found, dict) else None

    @property
    def from_dvc(self) -> bool:
        return self.inputs.declaration.get("by", "dvc.yaml") == "dvc.yaml"

    @property
    def from_harness_run(self) -> bool:
        """Did `harness run` write it, for a program that knows nothing of us?"""
        return "python_from" in self.inputs.runtime

    @property
    def roles(self) -> dict[str, dict[str, Any]]:
        """The inputs that are known by their role, and not by a path in the project."""
        return {name: d for name, d in self.inputs.artifacts.items() if d.get("outside") is True}

    @property
    def committable_sources(self) -> dict[str, str]:
        """Code that comes from DVC, as with a model, is in no commit."""
        return {k: v for k, v in self.inputs.sources.items() if not is_within(k, self.dvc)}

    def statement(self) -> dict[str, Any]:
        """Without the id, which is its digest."""
        subjects = self.outputs or {RESULTS_SUBJECT: {"sha256": digest_value(self.results)}}
        optional = {"dvc": self.dvc, "omitted": self.omitted}
        return {
            "_type": STATEMENT_TYPE,
            "subject": [_subject(name, subjects[name]) for name in sorted(subjects)],
            "predicateType": PREDICATE_TYPE,
            "predicate": {
                "stage": self.stage,
                "verdict": self.verdict,
                "inputs": self.inputs.as_json(),
                "results": self.results,
                "input_id": self.input_id,
                **{key: value for key, value in optional.items() if value},
            },
        }


def _subject(name: str, digests: Digests) -> dict[str, Any]:
    subject: dict[str, Any] = {"name": name, "digest": {"sha256": digests["sha256"]}}
    if annotations := {kind: value for kind, value in digests.items() if kind != "sha256"}:
        subject["annotations"] = annotations
    return subject
