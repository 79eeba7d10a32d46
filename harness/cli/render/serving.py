"""The wording of an export, and of what was observed at a server."""

from collections.abc import Iterator
from typing import Any

from harness.cli.render.text import Row, count, percent, shown, some
from harness.receipts.serving import ExportCheck, Flipped, ServerCheck


def name_export(check: ExportCheck) -> str:
    return " ".join(filter(None, (check.format, check.quantize)))


def export_rows(check: ExportCheck) -> Iterator[Row]:
    weights = [name for name in check.files if name.endswith((".gguf", ".safetensors"))]
    yield "export", f"{name_export(check)}: {some(weights, 3)}"
    programs = ", ".join(f"{name} {shown(version)}" for name, version in check.consumer.items())
    yield "export", f"its score is its own, from these files as they run in {programs}"
    yield from _against_native(check.flipped, check.drops)
    bound = f"; a server may be {_nats(check.bound)} away" if check.questions else ""
    yield "divergence", f"{_nats(check.divergence)} from evaluate's log-probabilities{bound}"
    yield from (("note", note) for note in check.notes)


def server_rows(check: ServerCheck) -> Iterator[Row]:
    server = " ".join(filter(None, (check.server, check.version)))
    model = f", the model {check.model} ({server})," if check.model else ""
    yield "observed", f"at {check.url}{model} against {check.export}"
    if check.flipped:
        yield from _against_native(check.flipped, check.drops or {})
    if check.divergence is not None:
        sides = f"{_nats(check.divergence)} from the adapter, {_nats(check.base_divergence)} from"
        yield "divergence", f"{sides} the base, on {count(len(check.rows), 'row')}"
        yield (
            "bound",
            f"{_nats(check.bound)}, so no smaller difference can be seen; {_visible(check)}",
        )
    yield from (("note", note) for note in check.notes)
    yield from (("FAILED", f"{cause}: {how}") for cause, how in check.faults.items())
    yield from (("cannot tell", doubt) for doubt in check.doubts)
    if check.outcome == "adapter":
        yield (
            "passed",
            "it is this adapter, behind the tokenizer, template and stop token of training",
        )


def _visible(check: ServerCheck) -> str:
    if check.visible_scale is None:
        return "even the base alone might be within it"
    return f"the adapter at scale {shown(check.visible_scale)} or less is beyond it"


def _against_native(flipped: Flipped, drops: dict[str, Any]) -> Iterator[Row]:
    named = f": {some(flipped.ids)}" if flipped.ids else ""
    outcome = f"{flipped.gained:,} gained, {flipped.lost:,} lost"
    yield "flipped", f"{count(flipped.changed, 'row')} against evaluate, {outcome}{named}"
    yield "drop", ", ".join(f"{name} {percent(drop)}" for name, drop in drops.items())


def _nats(value: Any) -> str:
    return f"{value:.3g} nats" if type(value) in (int, float) else shown(value)
