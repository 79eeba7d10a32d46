"""The wording of an audit, as text and as a page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.cli.words import (
    Row,
    count,
    inert,
    markdown_table,
    mermaid_text,
    percent,
    shown,
    some,
    without_repeats,
)
from harness.receipts.params import flatten

Trace = Mapping[str, Any]

SCORE_HEADER = ("date", "where", "stage", "receipt", "adapter", "gates", "scores")
_GATED = {True: "gated", False: "ungated", None: "unknown"}
_PLACES = {
    "tree": "in the tree",
    "git": "in git",
    "cache": "in DVC's cache",
    "remote": "in DVC's remote",
    "nowhere": "not to be had",
    "unknown": "unknown, as DVC's storage cannot be read",
}


def trace_rows(trace: Trace) -> list[Row]:
    rows: list[Row] = [("receipt", f"{trace['stage']} {shown(trace['id'])}, {_where(trace)}")]
    rows += [("score", _score(head, score)) for head, score in trace["scores"].items()]
    rows += [("metric", f"{name} {shown(value)}") for name, value in trace["metrics"].items()]
    if trace["adapter"]:
        rows.append(("adapter", _adapter(trace)))
    if trace["base"]:
        rows.append(("base", _pairs(trace["base"])))
    if trace["data"]:
        rows.append(("data", _pairs(trace["data"])))
    rows += [("runtime", line) for line in _runtimes(trace)]
    rows += [("back ends", f"{by}: {_backends(ran)}") for by, ran in trace["backends"].items()]
    rows += [("gates", line) for line in _gates(trace)]
    rows += [("code", line) for line in _code(trace)]
    if trace["recorded_in"] and trace["recorded_in"] != trace["code"]:
        rows.append(("recorded", _commit(trace["recorded_in"])))
    rows += [("artifacts", line) for line in _availability(trace)]
    rows.append(("lineage", ", ".join(f"{s['stage']} {shown(s['id'])}" for s in trace["lineage"])))
    return rows


def score_row(run: Trace) -> Row:
    heads = [f"{head} {percent(score.get('accuracy'))}" for head, score in run["scores"].items()]
    heads += [f"{name} {shown(value)}" for name, value in run["metrics"].items()]
    place = run["experiment"] or (run["commit"] or "")[:8]
    marks = [mark for mark in ("current", "kept") if run[mark]]
    return (
        run["date"] or "uncommitted",
        " ".join([place, *marks]).strip(),
        run["stage"],
        run["id"][:8],
        shown(run["adapter"]),
        _GATED[run["gated"]],
        some(heads, 6) if run["verdict"] == "pass" else "verdict fail",
    )


def trace_page(trace: Trace) -> list[str]:
    digests: list[Row] = [("receipt", trace["id"])]
    digests += [("adapter", trace["adapter"])] if trace["adapter"] else []
    digests += [(f"base {part}", str(digest)) for part, digest in trace["base"].items()]
    digests += [
        (f"score {h}", str(s["identity"])) for h, s in trace["scores"].items() if "identity" in s
    ]
    gates = [
        (by, name, str(how)) for by, ran in trace["gates"].items() for name, how in ran.items()
    ]
    files = [(name, file["sha256"], _PLACES[file["at"]]) for name, file in _files(trace).items()]
    runtime = [(key, str(value)) for key, value in flatten(trace["runtime"]).items() if value != {}]
    sections = {
        "Digests": markdown_table(("of", "SHA-256"), digests),
        "Lineage": _mermaid(trace["lineage"]),
        "Gates": markdown_table(("stage", "gate", "status"), without_repeats(gates)),
        "Artifacts": markdown_table(("file", "SHA-256", "where"), files),
        "Runtime": markdown_table(("key", "value"), runtime),
    }
    page = [f"## Receipt {trace['id'][:8]} of {inert(trace['stage'])}", ""]
    page += markdown_table(("", ""), without_repeats(trace_rows(trace)))
    for title, lines in sections.items():
        page += [f"### {title}", "", *lines] if lines else []
    return page


def _mermaid(stages: Sequence[Trace]) -> list[str]:
    nodes = {stage["id"]: f"n{number}" for number, stage in enumerate(stages)}
    lines = ["```mermaid", "flowchart LR"]
    for stage in stages:
        label = mermaid_text(f"{stage['stage']} {stage['id'][:8]}, {stage['verdict']}")
        lines.append(f'  {nodes[stage["id"]]}["{label}"]')
    for stage in stages:
        cited = set(stage["upstream"].values())
        # Each stage cites all its ancestors; only the nearest are drawn.
        further = {
            i for other in stages if other["id"] in cited for i in other["upstream"].values()
        }
        lines += [f"  {nodes[i]} --> {nodes[stage['id']]}" for i in nodes if i in cited - further]
    return [*lines, "```", ""]


def _where(trace: Trace) -> str:
    places = [mark for mark in ("current", "kept") if trace[mark]]
    places += [f"experiment {trace['experiment']}"] if trace["experiment"] else []
    places.append(f"committed in {trace['commit'][:8]}" if trace["commit"] else "not committed")
    return ", ".join([f"verdict {trace['verdict']}", *places])


def _score(head: str, score: Trace) -> str:
    text = f"{head} accuracy {percent(score.get('accuracy'))}"
    if isinstance(interval := score.get("interval"), list):
        text += f" ({' to '.join(map(percent, interval))})"
    if "base_accuracy" in score:
        text += f", without the delta {percent(score['base_accuracy'])}"
    if "identity" in score:
        text += f", {shown(score.get('label'))} identity {shown(score['identity'])}"
    return text


def _adapter(trace: Trace) -> str:
    maker = trace["made_by"]
    origin = f"made by {maker['stage']} {shown(maker['id'])}" if maker else "of unknown origin"
    seen = "" if trace["adapter_observed"] else "; declared as an input, not observed"
    return f"{shown(trace['adapter'])}, {origin}{seen}"


def _pairs(digests: Trace) -> str:
    return some(f"{name} {shown(digest)}" for name, digest in digests.items())


def _runtimes(trace: Trace) -> Iterator[str]:
    own = _runtime(trace["runtime"])
    yield from own
    for stage in trace["lineage"]:
        made_it = trace["made_by"] and stage["id"] == trace["made_by"]["id"]
        if made_it or stage["stage"] in trace["gates"]:
            yield from (
                f"{stage['stage']}: {x}" for x in _runtime(stage["runtime"]) if x not in own
            )


def _runtime(runtime: Trace) -> list[str]:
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


def _backends(ran: Trace) -> str:
    def describe(how: Any) -> str:
        if isinstance(how, dict) and "calls" in how:
            return f"{how.get('backend')} ({shown(how['calls'])} calls)"
        return "/".join(how) if isinstance(how, dict) else shown(how)

    return ", ".join(f"{kernel} {describe(how)}" for kernel, how in ran.items())


def _gates(trace: Trace) -> Iterator[str]:
    if trace["gated"] is not True:
        yield "ungated" if trace["gated"] is False else "unknown: a receipt that it cites is lost"
    for stage, statuses in trace["gates"].items():
        for status in dict.fromkeys(map(str, statuses.values())):
            names = [name for name, own in statuses.items() if str(own) == status]
            yield f"{stage}: {len(names)} {status}: {some(names, 6)}"


def _code(trace: Trace) -> Iterator[str]:
    own = next(stage for stage in trace["lineage"] if stage["id"] == trace["id"])
    if trace["code"]:
        yield _commit(trace["code"])
    else:
        yield "no commit holds these sources" if own["sources"] else "it recorded no sources"
    if own["imports"] == "unchecked":
        yield "its imports were not checked against the declared sources"
    for stage in trace["lineage"]:
        if stage["code"] and stage["code"] != own["code"]:
            yield f"{stage['stage']}: {stage['code'][:8]}"


def _commit(commit: Trace) -> str:
    return (
        f"{commit['commit'][:8]}, {commit['date']}, {commit['author']}, "
        f"signature {commit['signature']}"
    )


def _files(trace: Trace) -> dict[str, Trace]:
    return {name: file for stage in trace["lineage"] for name, file in stage["artifacts"].items()}


def _availability(trace: Trace) -> Iterator[str]:
    files = _files(trace)
    for place, number in Counter(file["at"] for file in files.values()).items():
        names = [name for name, file in files.items() if file["at"] == place]
        listed = f": {some(names)}" if place in ("nowhere", "unknown") else ""
        yield f"{count(number, 'file')} {_PLACES[place]}{listed}"
