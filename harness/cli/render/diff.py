"""The rows of a diff: the cause once, then what follows from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any

from harness.cli.render.findings import failures, rows_of
from harness.cli.render.scores import brief_score, figure
from harness.cli.render.text import Row, change, count, percent, shown, some
from harness.receipts.findings import Finding
from harness.receipts.results import SplitScores
from harness.review.report import CANNOT_REPLAY, CANNOT_TELL

_MOST_SHOWN = 4
_EXCERPT = 60
_NONDETERMINISTIC = "SAME INPUTS, OTHER OUTPUTS: nondeterminism, or an input that is not declared"
_UNEXPLAINED = "the outputs differ, and the cause may be in what the receipts leave out: "
_HARMLESS = {
    False: "the inputs changed, and the outputs did not",
    True: "same bits on another machine",
}
_VARIANCE = "p is McNemar's exact test on the paired rows; it leaves out seed variance"
_OF_METRICS = "for a metric, p is that of a permutation test on the paired rows"


def change_rows(findings: Sequence[Finding], remarks: Sequence[Finding]) -> list[Row]:
    def of(*kinds: str) -> list[Finding]:
        return [finding for finding in findings if finding.kind in kinds]

    rows = rows_of(of("altered", "unreadable", *CANNOT_TELL, *CANNOT_REPLAY))
    rows += [("WARNING", finding.stage, _NONDETERMINISTIC) for finding in of("nondeterministic")]
    for finding in of("unexplained"):
        rows.append(("unknown", finding.stage, _UNEXPLAINED + some(finding.details["hidden"])))
    rows += [("cause", _cause(f)) for f in findings if "stages" in f.details or f.kind == "config"]
    rows += [(f.kind, f.stage, _whole_stage(f)) for f in of("added", "removed")]
    effects = of("verdict", "output", "adapter", "tensor", "step", "score", "result")
    for stage, group in groupby(effects, lambda finding: finding.stage):
        rows += [("effect", stage, text) for text in _effects(list(group))]
    for is_portable, words in _HARMLESS.items():
        if stages := [f.stage for f in of("harmless") if ("portable" in f.details) == is_portable]:
            rows.append(("harmless", f"{some(stages, 10)}: {words}"))
    if any("p_value" in finding.details for finding in of("score")):
        rows.append(("note", _VARIANCE))
    if any("p_value" in one for f in of("score") for one in f.details.get("metrics", {}).values()):
        rows.append(("note", _OF_METRICS))
    return rows + rows_of(remarks, "note")


def _cause(finding: Finding) -> str:
    name, old, new = finding.name, finding.expected, finding.found
    match finding.kind:
        case "source" | "data":
            return _file(finding)
        case "package":
            was, now = (v.get("version") if isinstance(v, dict) else v for v in (old, new))
            how = f"{shown(now)}, with other files" if was == now else change(was, now)
            return f"package {name}   {how}"
        case "runtime":
            return f"runtime {name}   {change(old, new)}"
        case "upstream":
            return f"{finding.stage} rests on another run of {name}   {change(old, new)}"
        case "command" | "declaration":
            return f"{name} of {finding.stage}   {change(old, new)}"
    return f"{name}   {change(old, new)}"


def _file(finding: Finding) -> str:
    if finding.details.get("leftover"):
        return f"{finding.name}   not written by this run, but left from an older one"
    if finding.expected is None or finding.found is None:
        return f"{finding.name}   {'removed' if finding.found is None else 'added'}"
    if finding.details.get("line_endings"):
        return f"{finding.name}   only the line endings differ"
    if parts := finding.details.get("parts"):
        return f"{finding.name}   other {some(parts)}"
    if finding.details.get("same_tensors"):
        return f"{finding.name}   the bytes differ, and the tensors are identical"
    return f"{finding.name}   {change(finding.expected, finding.found)}"


def _whole_stage(finding: Finding) -> str:
    scores = SplitScores.read(finding.details).heads
    heads = [f"{head} {brief_score(score)}" for head, score in scores.items()]
    receipt = shown(finding.found or finding.expected)
    return ", ".join([f"receipt {receipt}", f"verdict {finding.details['verdict']}", *heads])


def _effects(findings: list[Finding]) -> Iterator[str]:
    def of(kind: str) -> list[Finding]:
        return [finding for finding in findings if finding.kind == kind]

    for verdict in of("verdict"):
        reason = f": {failures(verdict)}" if verdict.found == "fail" else ""
        yield f"verdict {change(verdict.expected, verdict.found)}{reason}"
    yield from (f"adapter {change(f.expected, f.found)}" for f in of("adapter"))
    for file, tensors in groupby(of("tensor"), lambda finding: finding.details.get("file")):
        yield from _tensors(file, list(tensors))
    for step in of("step"):
        yield f"the hash chain first differs at step {step.details['step']}"
    for score in of("score"):
        yield from _score(score)
    explained = {f.details.get("file") for f in of("tensor")} | {f.name for f in of("step")}
    if of("score"):  # they only restate it
        restating = ("metrics.json", "predictions.jsonl", "validation.jsonl", "confusion.json")
        explained |= {file.name for file in of("output") if file.name.endswith(restating)}
    files = [file for file in of("output") if file.name not in explained]
    yield from _capped([_file(file) for file in files], "file")
    yield from _capped([_result(result) for result in of("result")], "result")


def _result(result: Finding) -> str:
    ends = [result.expected, result.found]
    if result.name == "stretches":
        ends = [len(end) if isinstance(end, list) else 1 for end in ends]
        return f"segments of training {ends[0]} → {ends[1]}"
    return f"{result.name} {change(*ends)}"


def _capped(lines: list[str], noun: str) -> list[str]:
    if len(lines) <= _MOST_SHOWN + 1:
        return lines
    return [
        *lines[:_MOST_SHOWN],
        f"and {count(len(lines) - _MOST_SHOWN, f'more {noun}')} (see --json)",
    ]


def _tensors(file: str | None, tensors: list[Finding]) -> Iterator[str]:
    def size(tensor: Finding) -> float:
        relative = tensor.details.get("relative", math.inf)
        return math.inf if math.isnan(relative) else relative

    where = f"{file}: " if file else ""
    yield f"{where}{len(tensors):,} of {count(tensors[0].details['of'], 'tensor')} changed"
    lines = [_tensor(tensor) for tensor in sorted(tensors, key=size, reverse=True)]
    yield from (f"  {line}" for line in _capped(lines, "tensor"))


def _tensor(tensor: Finding) -> str:
    parts, details = [tensor.name], tensor.details
    if tensor.expected != tensor.found:
        parts.append(change(tensor.expected, tensor.found))
    if "relative" in details:
        parts.append(f"relative {details['relative']:.2g}, at most {details['max_abs']:.2g}")
    return "   ".join(parts)


def _score(score: Finding) -> Iterator[str]:
    details = score.details
    text = f"{score.name} accuracy "
    if perplexity := details.get("perplexity"):
        text = f"{score.name} perplexity {' → '.join(map(figure, perplexity))}"
        if score.expected is None and score.found is None:  # plain text
            yield text
            return
        text += ", exact match "
    text += f"{percent(score.expected)} → {percent(score.found)}"
    if details.get("paired"):
        text += (
            f"   ({len(details['flipped']):,} of {count(details['paired'], 'row')} changed: "
            f"{details['gained']:,} gained, {details['lost']:,} lost, p = {details['p_value']:.2g})"
        )
    elif score.expected == score.found:
        text += "   " + some(f"{key} {change(*ends)}" for key, ends in details["figures"].items())
    yield text
    yield from (_metric(*item) for item in details.get("metrics", {}).items())
    if details.get("rows_lacking"):
        yield "  the rows were not compared, as the predictions are not at hand: no paired test"
    if details.get("other_rows"):
        yield "  other rows were scored: p means nothing unless each id still names the same row"
    if details.get("unpaired"):
        yield f"  on one side only, or with another label: {count(details['unpaired'], 'row')}"
    if flipped := details.get("flipped"):
        yield "  " + some(map(_flip, flipped), 3)


def _flip(row: Mapping[str, Any]) -> str:
    """Two long answers are shown from just before the place where they part."""
    texts = [row["was"], row["now"]]
    if all(isinstance(text, str) for text in texts) and max(map(len, texts)) > _EXCERPT:
        start = max(0, len(commonprefix(texts)) - _EXCERPT // 4)  # noqa: RUF071 - no paths
        end = start + _EXCERPT
        texts = ["…" * bool(start) + one[start:end] + "…" * (len(one) > end) for one in texts]
    return f"{row['id']}: {change(*texts)}"


def _metric(name: str, found: Mapping[str, Any]) -> str:
    text = f"  {name} {' → '.join(map(figure, found['means']))}"
    if "p_value" not in found:
        return text
    moved = f"{found['higher']:,} higher, {found['lower']:,} lower"
    return f"{text}   ({moved} of {count(found['paired'], 'row')}, p = {found['p_value']:.2g})"
