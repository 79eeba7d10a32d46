"""harness.json, which training writes beside an adapter."""

from pathlib import Path
from typing import Any

from attrs import asdict, field, frozen

from harness.errors import UsageError
from harness.identity.adapter import ADAPTER_NOTE, read_adapter_note


@frozen
class Note:
    format: dict[str, Any] = field(factory=dict)
    """How text became tokens, and which of them the loss covered."""
    labels: dict[str, list[str]] = field(factory=dict)
    majority: dict[str, str] = field(factory=dict)
    base: dict[str, str] = field(factory=dict)
    root: str | None = None
    """The prefix of the text model's names in the adapter's keys."""
    thinking: str | None = None
    """Whether its chats were rendered with thinking `on`, `off` or `mixed`, if that is recorded."""

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, {})}


def read_note(folder: Path) -> Note:
    path, values = folder / ADAPTER_NOTE, read_adapter_note(folder)
    if values is None:
        return Note()
    try:
        base, labels, majority, form = (
            dict(values.get(name, {})) for name in ("base", "labels", "majority", "format")
        )
        root, thinking = values.get("root"), values.get("thinking")
        note = Note(form, labels, majority, base, None if root is None else str(root), thinking)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a note of an adapter's base and labels: {error}") from None
    if thinking not in (None, "on", "off", "mixed"):
        raise UsageError(f"{path}: thinking must be on, off or mixed")
    for head, names in note.labels.items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"{path}: the labels of {head} must be a list of text")
    return note
