"""What `harness evaluate` and `harness lm-eval` both say of the adapter that they scored."""

from collections.abc import Iterator

from harness.receipts.results import LmEvalResults, Maker, ScoreResults

Scored = ScoreResults | LmEvalResults


def name_origin(results: Scored) -> str:
    origin = results.origin
    return f"made by {origin.stage}" if isinstance(origin, Maker) else "of unknown origin"


def name_base(results: Scored) -> str:
    if not (source := results.base_source):
        return "unnamed"
    return source.name + (f" at {source.revision[:12]}" if source.revision else "")


def install_notes(results: Scored) -> Iterator[str]:
    for tower, count in results.install.get("left_out", {}).items():
        yield f"{count} tensors for the vision tower ({tower}) were left out: no text passes it"
    if sizes := results.install.get("vocabulary"):
        yield f"the vocabulary was resized from {sizes['stored']:,} to {sizes['trained']:,} tokens"
