"""The wording of an audit, as text and as a page."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.cli.render.scores import describe_score, places_in_tree
from harness.cli.render.serving import export_rows, server_rows
from harness.cli.render.text import Row, count, shown, some, without_repeats
from harness.config import GENERIC
from harness.errors import printable
from harness.project.params import flatten, flatten_filled
from harness.publish.markdown import inert, markdown_table
from harness.receipts.base_format import name_base_format
from harness.receipts.external_inputs import SPLITS
from harness.receipts.findings import differences
from harness.receipts.results import NONE_ALONE
from harness.review.audit.trace import Ancestor, CitedGate, DoubtfulRows, Statuses, Trace
from harness.review.storage.git import Commit

_DOUBTS = {
    "truncated": ("row", "cut short"),
    "skipped_rows": ("bad row", "skipped"),
    "shared_rows": ("row", "in two splits"),
    "repeated_rows": ("row", "repeating an earlier row"),
    "unseen_labels": ("row", "with a label unseen in training"),
    "untrained_turns": ("assistant turn", "neither trained nor scored"),
}
_PLACES = {
    "tree": "in the tree",
    "git": "in git",
    "cache": "in DVC's cache",
    "remote": "in DVC's remote",
    "bundle": "in the bundle",
    "left-out": "known by digest alone",
    "nowhere": "not to be had",
    "unknown": "unknown, as DVC's storage cannot be read",
}


def trace_rows(trace: Trace, *, in_git: bool = True) -> list[Row]:
    """A bundle has no git, by which to say where a receipt or its code lies."""
    where = _where(trace) if in_git else f"verdict {trace.verdict}"
    rows: list[Row] = [("receipt", f"{trace.stage} {shown(trace.id)}, {where}")]
    for label, scores in (("score", trace.scores), ("validation", trace.validation)):
        rows += [(label, describe_score(h, one)) for h, one in scores.items() if one.has_accuracy]
    rows += [("metric", f"{name} {shown(value)}") for name, value in trace.metrics.items()]
    rows += export_rows(trace.export_check) if trace.export_check else ()
    rows += server_rows(trace.server_check) if trace.server_check else ()
    if trace.adapter:
        rows.append(("adapter", _adapter(trace)))
    rows += [("selection", line) for line in _selection(trace)]
    if base := _base(trace):
        rows.append(("base", base))
    if held := name_base_format(trace.base, trace.trained_on):
        rows.append(("base", f"the adapter ran on {held}"))
    if data := _data(trace):
        rows.append(("data", some(data, 10)))
    rows += [("command", f"{by}: {shlex.join(words)}") for by, words in trace.commands.items()]
    for by, settings in trace.settings.items():
        rows += [("settings", f"{by}: {_pairs(settings, 20)}")] if settings else []
    if trace.format:
        rows.append(("format", _format(trace.format)))
    rows += [("rows", _doubtful(counted)) for counted in trace.doubtful_rows]
    rows += [("runtime", line) for line in _runtime_lines(trace)]
    rows += [("back ends", f"{by}: {_backends(ran)}") for by, ran in trace.backends.items()]
    if GENERIC in trace.families.values():
        rows.append(("gates", NONE_ALONE))
    if not trace.gated:
        lost = trace.gated is None
        rows.append(("gates", "unknown: a receipt that it cites is lost" if lost else "ungated"))
    rows += [("gates", line) for line in _gate_lines(trace.gates)]
    rows += _training_rows(trace)
    rows += [("code", line) for line in _code(trace) if in_git]
    if trace.recorded_in and trace.recorded_in != trace.code:
        rows.append(("recorded", _commit(trace.recorded_in)))
    rows += [("artifacts", line) for line in _availability(trace)]
    rows.append(("lineage", ", ".join(f"{s.stage} {shown(s.id)}" for s in trace.lineage)))
    return rows


def trace_page(trace: Trace, *, in_git: bool = True) -> list[str]:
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
    runtime = [(key, str(value)) for key, value in flatten_filled(trace.runtime).items()]
    sections = {
        "Digests": markdown_table(("of", "SHA-256"), digests),
        "Lineage": _mermaid(trace.lineage),
        "Gates": markdown_table(("stage", "gate", "status"), without_repeats(gates)),
        "Artifacts": markdown_table(("file", "SHA-256", "where"), files),
        "Runtime": markdown_table(("key", "value"), runtime),
    }
    page = [f"## Receipt {trace.id[:8]} of {inert(trace.stage)}", ""]
    page += markdown_table(("", ""), without_repeats(trace_rows(trace, in_git=in_git)))
    for title, lines in sections.items():
        page += [f"### {title}", "", *lines] if lines else []
    return page


def _mermaid(stages: Sequence[Ancestor]) -> list[str]:
    nodes = {stage.id: f"n{number}" for number, stage in enumerate(stages)}
    lines = ["```mermaid", "flowchart LR"]
    for stage in stages:
        text = printable(f"{stage.stage} {stage.id[:8]}, {stage.verdict}")
        label = re.sub(r"[^A-Za-z0-9 .,-]", lambda match: f"#{ord(match[0])};", text)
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


def _selection(trace: Trace) -> Iterator[str]:
    training = trace.training
    if not (training and (seen := training.validation)):
        return
    best = f"the loss on the validation rows {shown(seen.rows)} was least at step {seen.best_step}"
    kept = f"step {seen.kept_step} of {training.steps} was kept"
    if not seen.chose:
        yield f"{kept}, and no rows chose it; {best}"
        return
    yield f"{kept}{', after an early stop' * seen.stopped_early}; {best}"
    for split in training.chosen_on or ():
        yield f"the rows of the {split} score chose this adapter, so that score flatters it"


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


def _doubtful(counted: DoubtfulRows) -> str:
    where = f" ({counted.where})" if counted.where else ""
    noun, doubt = _DOUBTS[counted.kind]
    return f"{counted.stage}: {count(counted.rows, noun)} {doubt}{where}"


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


def _runtime_lines(trace: Trace) -> Iterator[str]:
    own = _runtime(trace.runtime)
    yield from own
    for stage in trace.lineage:
        if stage.id in trace.gate_ids.values():
            lines = _runtime(stage.runtime)
            yield from (f"{stage.stage}: {line}" for line in lines if line not in own)


def _gate_lines(gates: Mapping[str, Statuses]) -> Iterator[str]:
    for stage, statuses in gates.items():
        for status in dict.fromkeys(map(str, statuses.values())):
            names = [name for name, own in statuses.items() if str(own) == status]
            yield f"{stage}: {len(names)} {status}: {some(names, 6)}"


def _training_rows(trace: Trace) -> Iterator[Row]:
    """Only what is not as for the run itself."""
    training = trace.training
    if not training:
        return
    for segment in training.segments:
        steps = f"steps {shown(segment.first)} to {shown(segment.last)}"
        lines = [*_elsewhere(segment.runtime, trace.runtime), *_cited(segment.gates)]
        lines += [_backends(segment.backends)] if segment.backends else []
        yield from (("segment", f"{steps}: {line}") for line in lines)
    if training.segments:
        unsure = "so no rerun is said to give the same bits"
        effect = "which changes no portable bit" if training.portable else unsure
        yield "segment", f"resumed on another runtime, {effect}"
        return
    if training.runtime != trace.runtime:
        yield from (("trained on", x) for x in _elsewhere(training.runtime, trace.runtime))
    if {stage: gate.id for stage, gate in training.gates.items()} != trace.gate_ids:
        yield from (("trained under", line) for line in _cited(training.gates))


def _backends(ran: Mapping[str, Any]) -> str:
    def describe(how: Any) -> str:
        if isinstance(how, dict) and "calls" in how:
            return f"{how.get('backend')} ({shown(how['calls'])} calls)"
        return "/".join(how) if isinstance(how, dict) else shown(how)

    return ", ".join(f"{kernel} {describe(how)}" for kernel, how in ran.items())


def _cited(gates: Mapping[str, CitedGate]) -> list[str]:
    by_name = {f"{stage} {shown(gate.id)}": gate.statuses for stage, gate in gates.items()}
    return list(_gate_lines(by_name)) or ["no gate"]


def _elsewhere(runtime: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """Two runtimes that read alike are told apart by the keys in which they differ."""
    lines = _runtime(runtime)
    if lines != _runtime(own):
        return lines
    sides = flatten_filled(runtime), flatten_filled(own)
    other = [f"{one.name} {shown(one.expected)}" for one in differences("", "", *sides)]
    return [*lines, f"but with {some(other)}"] if other else lines


def _runtime(runtime: Mapping[str, Any]) -> list[str]:
    flat = flatten(runtime)
    device = flat.get("gpu.name") or flat.get("cpu.model")
    machine = [f"{flat.get('device')} ({device})", f"Python {flat.get('python')}"]
    machine += [f"threads {flat['threads']}"] if "threads" in flat else []
    machine += [f"driver {flat['gpu.driver']}"] if "gpu.driver" in flat else []
    machine += ["taken from PATH"] if flat.get("python_from") == "PATH" else []
    packages = [
        f"{key.split('.')[1]} {version}"
        for key, version in flat.items()
        if key.startswith("packages.") and key.endswith(".version")
    ]
    return [", ".join(machine), *([", ".join(packages)] if packages else [])]
