"""A policy file. Whatever would let a rule ask for nothing is an error."""

import os
import re
from pathlib import Path
from typing import Any

from attrs import evolve, field, fields, frozen

from harness.config import BaseFormat
from harness.config.structuring import Invalid, must, structure
from harness.errors import UsageError
from harness.evaluation.text_metrics import is_number
from harness.project.params import flatten, read_mapping

DIGEST = re.compile("[0-9a-f]{64}")
_BASE = re.compile(r"[0-9a-f]{64}|[\w.-]+/[\w.-]+(@[0-9a-f]{40})?")
_NAMES = must(lambda names: all(x and x.isprintable() for x in names), "names that are not empty")
_ONLY_ALLOW = ("allow_unsigned", "allow_recorded_scores")


@frozen
class Policy:
    signed_by: tuple[str, ...] = field(default=(), validator=_NAMES)
    gates: tuple[str, ...] = field(default=(), validator=_NAMES)
    base: str | None = field(
        default=None,
        validator=must(
            lambda x: x is None or bool(_BASE.fullmatch(x)),
            "all 64 digits of its `weights` digest, or OWNER/NAME[@COMMIT] on the hub",
        ),
    )
    base_format: BaseFormat | None = None
    test_rows: str | None = field(
        default=None,
        validator=must(lambda x: x is None or bool(DIGEST.fullmatch(x)), "a digest of 64 digits"),
    )
    no_shared_rows: bool = False
    min_score: dict[str, Any] = field(factory=dict)
    max_score: dict[str, Any] = field(factory=dict)
    committed: bool = False
    allow_unsigned: bool = False
    allow_recorded_scores: bool = False

    def __attrs_post_init__(self) -> None:
        for rule, bounds in (("min_score", self.min_score), ("max_score", self.max_score)):
            for name, bound in bounds.items():
                if isinstance(bound, bool) or not is_number(bound):
                    raise Invalid(f"{rule}.{name}", f"must be a number, found {bound!r}")
                if name.endswith(".accuracy") and not 0 <= bound <= 1:
                    raise Invalid(f"{rule}.{name}", f"must be from 0 to 1, found {bound!r}")
        if any(name.endswith(".perplexity") for name in self.min_score):
            raise Invalid("min_score", "a lower perplexity is better: bound it in max_score")

    @property
    def rules(self) -> list[str]:
        names = (one.name for one in fields(Policy))
        return [name for name in names if name not in _ONLY_ALLOW and getattr(self, name)]

    @property
    def keys(self) -> list[Path]:
        return list(map(Path, self.signed_by))


def read_policy(path: Path) -> Policy:
    """Its keys are found from the policy's own folder."""
    values = read_mapping(path)
    if empty := [key for key, value in values.items() if value in (None, [], {})]:
        raise UsageError(f"{path}: {empty[0]} is empty: fill it in, or remove it")
    for rule in ("min_score", "max_score"):
        if not isinstance(values.get(rule, {}), dict):
            raise UsageError(f"{path}: {rule} names its figures, as `HEAD.accuracy: 0.9`")
        bounds = [
            x for key, one in values.get(rule, {}).items() for x in flatten(one, str(key)).items()
        ]
        values[rule] = dict(bounds)
        if len(values[rule]) < len(bounds):
            raise UsageError(f"{path}: {rule} bounds a figure twice")
    policy = structure(values, Policy, str(path))
    if not policy.rules:
        raise UsageError(f"{path} has no rule, so anything would pass")
    if policy.signed_by and policy.allow_unsigned:
        raise UsageError(f"{path} has both signed_by and allow_unsigned: remove one")
    if not (policy.signed_by or policy.allow_unsigned):
        raise UsageError(
            f"{path} has no key, and anyone can forge what is not signed: "
            "add signed_by, or accept that with `allow_unsigned: true`"
        )
    keys = map(os.path.expanduser, policy.signed_by)  # Path's raises on an unknown user
    return evolve(policy, signed_by=tuple(str(path.parent / key) for key in keys))
