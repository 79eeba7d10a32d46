"""Nested JSON, item by item, so that a finding can say where it differs."""

from typing import Any

from harness.identity.canonical import same_value
from harness.project.params import flatten
from harness.receipts.findings import Finding, differences


def misstated(kind: str, expected: Any, found: Any) -> list[Finding]:
    """The whole is compared, for a key with dots in it could stand in for a nested one."""
    if same_value(expected, found):
        return []
    named = list(differences(kind, "", by_place(expected), by_place(found)))
    return named or [Finding(kind, "", "its structure", details={"whole": True})]


def by_place(value: Any) -> dict[str, Any]:
    """Each item of each list under a key of its own, so that a finding can name the figure."""

    def indexed(value: Any) -> Any:
        if isinstance(value, list) and value:
            return {str(index): indexed(item) for index, item in enumerate(value)}
        if isinstance(value, dict):
            return {str(key): indexed(item) for key, item in value.items()}
        return value

    return flatten(indexed(value))
