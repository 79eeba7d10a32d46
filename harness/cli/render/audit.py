"""The wording of an audit, as text and as a page."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.cli.render.runtimes import backends, gate_lines, runtime_lines, training_rows
from harness.cli.render.scores import describe_score, places_in_tree
from harness.cli.render.text import (
    Row,
    count,
    inert,
    markdown_table,
    mermaid_text,
    shown,
    some,
    without_repeats,
)
from harness.project.params import flatten
from harness.receipts.external_inputs import SPLITS
from harness.review.audit.trace import Ancestor, DoubtfulRows, Trace
from harness.review.storage.git import Commit

_DOUBTS = {
    "truncated": "cut short",
    "shared_rows": "in two splits",
    "repeated_rows": "repeating an earlier row",
    "unseen_labels": "with a label unseen in training",
}
_PLACES = {
    "tree": "in the tree",
    "git": "in git",
    "cache": "in DVC's cache",
    "remote": "in DVC's remote",
    "nowhere": "not to be had",
    "unknown": "unknown, as DVC's storage cannot be read",
}


def trace_rows(trace: Trace) -> list[Row]:
    rows: list[Row] = [("receipt", f"{trace.stage} {shown(trace.id)}, {_where(trace)}")]
    for label, scores in (("score", trace.scores), ("validation", trace.validation)):
        rows += [(label, describe_score(h, one)) for h, one in scores.items() if one.has_accuracy]
    rows += [("metric", f"{name} {shown(value)}") for name, value in trace.metrics.items()]
    if trace.adapter:
        rows.append(("adapter", _adapter(trace)))
    if base := _base(trace):
        rows.append(("base", base))
    if data := _data(trace):
        rows.append(("data", some(data, 10)))
    rows += [("command", f"{by}: {shlex.join(words)}") for by, words in trace.commands.items()]
    for by, settings in trace.settings.items():
        rows += [("settings", f"{by}: {_pairs(settings, 20)}")] if settings else []
    if trace.format:
        rows.append(("format", _format(trace.format)))
    rows += [("rows", _doubtful(counted)) for counted in trace.doubtful_rows]
    rows += [("runtime", line) for line in runtime_lines(trace)]
    rows += [("back ends", f"{by}: {backends(ran)}") for by, ran in trace.backends.items()]
    rows += [("gates", line) for line in _gates(trace)]
    rows += training_rows(trace)
    rows += [("code", line) for line in _code(trace)]
    if trace.recorded_in and trace.recorded_in != trace.code:
        rows.append(("recorded", _commit(trace.recorded_in)))
    rows += [("artifacts", line) for line in _availability(trace)]
    rows.append(("lineage", ", ".join(f"{s.stage} {shown(s.id)}" for s in trace.lineage)))
    return rows


def trace_page(trace: Trace) -> list[str]:
    digests: list[Row] = [("receipt", trace.id)]
    digests += [("adapter", trace.adapter)] if trace.adapter else []
    digests += [(f"base {part}", str(digest)) for part, digest in trace.base.items()]
    digests += [
        (f"{label} {head}", str(score.identity))
        for label, scores in (("score", trace.scores), ("validation", trace.validation))
        for head, score in scores.items()
        if score.identity is not None
    ]
    gates = [(by, name, str(how)) for by, ran in trace.gates.items() for name, how in ran.items()]
    files = [(*file, _PLACES[place]) for file, place in _files(trace).items()]
    runtime = [(key, str(value)) for key, value in flatten(trace.runtime).items() if value != {}]
    sections = {
        "Digests": markdown_table(("of", "SHA-256"), digests),
        "Lineage": _mermaid(trace.lineage),
        "Gates": markdown_table(("stage", "gate", "status"), without_repeats(gates)),
        "Artifacts": markdown_table(("file", "SHA-256", "where"), files),
        "Runtime": markdown_table(("key", "value"), runtime),
    }
    page = [f"## Receipt {trace.id[:8]} of {inert(trace.stage)}", ""]
    page += markdown_table(("", ""), without_repeats(trace_rows(trace)))
    for title, lines in sections.items():
        page += [f"### {title}", "", *lines] if lines else []
    return page


def _mermaid(stages: Sequence[Ancestor]) -> list[str]:
    nodes = {stage.id: f"n{number}" for number, stage in enumerate(stages)}
    lines = ["```mermaid", "flowchart LR"]
    for stage in stages:
        label = mermaid_text(f"{stage.stage} {stage.id[:8]}, {stage.verdict}")
        lines.append(f'  {nodes[stage.id]}["{label}"]')
    for stage in stages:
        cited = set(stage.upstream.values())
        # Each stage cites all its ancestors; only the nearest are drawn.
        further = {i for other in stages if other.id in cited for i in other.upstream.values()}
        lines += [f"  {nodes[i]} --> {nodes[stage.id]}" for i in nodes if i in cited - further]
    return [*lines, "```", ""]


def _where(trace: Trace) -> str:
    places = places_in_tree(trace)
    places += [f"experiment {trace.experiment}"] if trace.experiment else []
    places.append(f"committed in {trace.commit[:8]}" if trace.commit else "not committed")
    return ", ".join([f"verdict {trace.verdict}", *places])


def _adapter(trace: Trace) -> str:
    maker = trace.made_by
    origin = f"made by {maker.stage} {shown(maker.id)}" if maker else "of unknown origin"
    seen = "" if trace.adapter_observed else "; declared as an input, not observed"
    return f"{shown(trace.adapter)}, {origin}{seen}"


def _base(trace: Trace) -> str:
    name, revision = (trace.names.get(key) for key in ("base", "revision"))
    source = f"{name} at {revision}" if name and revision else name
    return ": ".join(filter(None, (source, _pairs(trace.base))))


def _data(trace: Trace) -> list[str]:
    """The user's own files come first. A split that no file holds has a name and no digest."""
    names, digests = trace.names, trace.data
    roles = [role for role in names if role in digests or role in SPLITS]
    own = [f"{r} ({names[r]}) {shown(digests[r]) if r in digests else ''}".strip() for r in roles]
    return own + [f"{name} {shown(digests[name])}" for name in digests if name not in names]


def _pairs(digests: Mapping[str, Any], most: int = 5) -> str:
    return some((f"{name} {shown(digest)}" for name, digest in digests.items()), most)


def _format(described: Mapping[str, Any]) -> str:
    """A suffix or a mask is quoted, for its spaces count."""
    parts = flatten(described)
    quoted = {k: f'"{v}"' for k, v in parts.items() if isinstance(v, str) and not v.isalnum()}
    return _pairs(parts | quoted, 12)


def _gates(trace: Trace) -> Iterator[str]:
    if trace.gated is not True:
        yield "ungated" if trace.gated is False else "unknown: a receipt that it cites is lost"
    yield from gate_lines(trace.gates)


def _doubtful(counted: DoubtfulRows) -> str:
    where = f" ({counted.where})" if counted.where else ""
    if counted.kind == "untrained_turns":
        turns = count(counted.rows, "assistant turn")
        return f"{counted.stage}: {turns} neither trained nor scored{where}"
    rows = count(counted.rows, "row")
    return f"{counted.stage}: {rows} {_DOUBTS[counted.kind]}{where}"


def _code(trace: Trace) -> Iterator[str]:
    own = next(stage for stage in trace.lineage if stage.id == trace.id)
    if trace.code:
        yield _commit(trace.code)
    else:
        yield "no commit holds these sources" if own.sources else "it recorded no sources"
    if own.imports == "unchecked":
        yield "its imports were not checked against the declared sources"
    elif own.imports == "observed":
        yield "its sources include the project's modules that its Pythons imported"
    for stage in trace.lineage:
        if stage.code and stage.code != own.code:
            yield f"{stage.stage}: {stage.code[:8]}"


def _commit(commit: Commit) -> str:
    return f"{commit.commit[:8]}, {commit.date}, {commit.author}, signature {commit.signature}"


def _files(trace: Trace) -> dict[tuple[str, str], str]:
    """Where each can be had, by name and digest: a frozen stage may have read another version."""
    files = (item for stage in trace.lineage for item in stage.artifacts.items())
    return {(name, file.sha256): file.at for name, file in files}


def _availability(trace: Trace) -> Iterator[str]:
    files = _files(trace)
    for place, number in Counter(files.values()).items():
        names = [name for (name, _), at in files.items() if at == place]
        listed = f": {some(names)}" if place in ("nowhere", "unknown") else ""
        yield f"{count(number, 'file')} {_PLACES[place]}{listed}"
