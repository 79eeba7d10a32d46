"""The identity of a role (the backbone, a head), and of a score."""

from collections.abc import Mapping
from typing import Any

from attrs import asdict, frozen

from harness.identity.canonical import digest_value

SCORE_LABEL = "adapted"


@frozen
class Provenance:
    """What the roles of one adapted model have in common."""

    base: Mapping[str, str]
    adapter: str
    config: Mapping[str, Any]
    runtime: Mapping[str, Any]
    sources: Mapping[str, str]
    arithmetic: str

    def role_identity(self, role: str, tensors: str) -> str:
        """`tensors` is the weights digest of that role's own trained tensors, as loaded."""
        shared = asdict(self)
        return digest_value(
            {"schema": "harness.role.v1", "role": role, "tensors": tensors} | shared
        )


def score_identity(role_identity: str, rows: str) -> str:
    return digest_value(
        {"schema": "harness.score.v1", "label": SCORE_LABEL, "role": role_identity, "rows": rows}
    )
