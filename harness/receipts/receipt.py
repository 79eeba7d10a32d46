"""The receipt as a value, and the in-toto statement that it stands for."""

import functools
from typing import Any, Literal

from attrs import asdict, field, frozen

from harness.identity.artifacts import Digests
from harness.identity.canonical import digest_value

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:harness:receipt:v1"

Verdict = Literal["pass", "fail"]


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


@frozen(slots=False)
class Receipt:
    stage: str
    verdict: Verdict
    inputs: Inputs
    outputs: dict[str, Digests]
    results: dict[str, Any]

    @functools.cached_property
    def input_id(self) -> str:
        return digest_value(asdict(self.inputs, recurse=False))

    @functools.cached_property
    def id(self) -> str:
        return digest_value(self._statement_without_id())

    def statement(self) -> dict[str, Any]:
        statement = self._statement_without_id()
        statement["predicate"]["id"] = self.id
        return statement

    def _statement_without_id(self) -> dict[str, Any]:
        return {
            "_type": STATEMENT_TYPE,
            "subject": [_subject(name, self.outputs[name]) for name in sorted(self.outputs)],
            "predicateType": PREDICATE_TYPE,
            "predicate": {
                "stage": self.stage,
                "verdict": self.verdict,
                "inputs": asdict(self.inputs, recurse=False),
                "results": self.results,
                "input_id": self.input_id,
            },
        }


def _subject(name: str, digests: Digests) -> dict[str, Any]:
    subject: dict[str, Any] = {"name": name, "digest": {"sha256": digests["sha256"]}}
    if annotations := {kind: value for kind, value in digests.items() if kind != "sha256"}:
        subject["annotations"] = annotations
    return subject
