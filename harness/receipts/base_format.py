"""Which base a run had: the one in BF16, or the one in NF4 that was made from it."""

from collections.abc import Mapping
from typing import Any

from harness.receipts.results import ScoreResults

TRAINED_ON = "trained_on"
"""The key in a score's `install`, if the adapter's note says that its base was in NF4."""


def name_base_format(base: Mapping[str, Any], trained_on: object) -> str | None:
    """From the base's digests. None if neither they nor the adapter's training had NF4."""
    if "nf4" in base:
        return "the base in NF4" + ", as in training" * (trained_on == "nf4")
    if trained_on == "nf4":
        return "the base in BF16, and not the one in NF4 that trained it"
    return None


def base_format_notes(scored: ScoreResults) -> list[str]:
    """For an export or a server, which is compared with this score."""
    held = name_base_format(scored.base, scored.install.get(TRAINED_ON))
    return [f"it is compared with the adapter on {held}"] if held else []
