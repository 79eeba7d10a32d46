"""What logic returns, and only the command line puts into words."""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import field, frozen

from harness.identity.canonical import same_value


@frozen
class Finding:
    kind: str
    stage: str
    name: str
    expected: Any = None
    found: Any = None
    details: dict[str, Any] = field(factory=dict)
    """Further keys of its JSON form."""

    def as_json(self) -> dict[str, Any]:
        keys = ("kind", "stage", "name", "expected", "found")
        return {key: getattr(self, key) for key in keys} | self.details


def differences(
    kind: str, stage: str, recorded: Mapping[str, Any], found: Mapping[str, Any]
) -> Iterator[Finding]:
    for name in sorted(recorded.keys() | found.keys()):
        if name not in recorded or name not in found or not same_value(recorded[name], found[name]):
            yield Finding(kind, stage, name, recorded.get(name), found.get(name))
