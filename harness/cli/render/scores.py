"""The wording of scores: of one head, of a run in a table, and of runs that differ in seed."""

from collections.abc import Iterator
from typing import Any

from harness.cli.render.serving import name_export
from harness.cli.render.text import Row, count, percent, shown, some
from harness.receipts.results import Score
from harness.review.audit.trace import RunSummary, SeedGroup
from harness.review.scores import is_of_answers

SCORE_HEADER = ("date", "where", "stage", "receipt", "adapter", "gates", "scores")
GROUP_HEADER = ("params", "seeds", "runs", "figure", "mean", "st. dev.", "range")
_GATED = {True: "gated", False: "ungated", None: "unknown"}


def figure(value: Any) -> str:
    return f"{value:#.4g}".removesuffix(".") if type(value) in (int, float) else shown(value)


def describe_score(head: str, score: Score) -> str:
    if score.perplexity is not None and not score.has_accuracy:
        return f"{head} perplexity {figure(score.perplexity)}"
    measure = "exact match" if is_of_answers(score) else "accuracy"
    text = f"{head} {measure} {percent(score.accuracy)}"
    if score.interval:
        text += f" ({' to '.join(map(percent, score.interval))})"
    if score.base_accuracy is not None:
        text += f", without the delta {percent(score.base_accuracy)}"
    if score.perplexity is not None:
        text += f", perplexity {figure(score.perplexity)}"
    if score.base_perplexity is not None:
        text += f", without the delta {figure(score.base_perplexity)}"
    for name, metric in (score.metrics or {}).items():
        text += f", {name} {figure(metric.mean)} ({' to '.join(map(figure, metric.interval))})"
        if metric.base_mean is not None:
            text += f", without the delta {figure(metric.base_mean)}"
    if score.cut_off:
        text += f", {count(score.cut_off, 'text')} cut off"
    if score.identity is not None:
        text += f", {shown(score.label)} identity {shown(score.identity)}"
    return text


def brief_score(score: Score, *, metrics: bool = True) -> str:
    if score.perplexity is None:
        return percent(score.accuracy)
    parts = [f"exact match {percent(score.accuracy)}"] * score.has_accuracy
    if metrics and score.metrics:
        parts += [f"{name} {figure(metric.mean)}" for name, metric in score.metrics.items()]
    return ", ".join([*parts, f"perplexity {figure(score.perplexity)}"])


def _on_validation(score: Score | None) -> str:
    return f" (validation {brief_score(score, metrics=False)})" if score else ""


def places_in_tree(run: RunSummary) -> list[str]:
    return ["current"] * run.current + ["kept"] * run.kept


def score_row(run: RunSummary) -> Row:
    heads = [
        f"{head} {brief_score(score)}{_on_validation(run.validation.get(head))}"
        for head, score in run.scores.items()
        if score.has_accuracy  # or its figures are among the metrics
    ]
    heads += [f"{name} {shown(value)}" for name, value in run.metrics.items()]
    place = run.experiment or (run.commit or "")[:8]
    declared = " (declared)" if run.adapter and not run.adapter_observed else ""
    return (
        run.date or "uncommitted",
        " ".join([place, *places_in_tree(run)]).strip(),
        run.stage,
        run.id[:8],
        shown(run.adapter) + declared,
        _GATED[run.gated],
        _whose(run) + (some(heads, 6) if run.verdict == "pass" else "verdict fail"),
    )


def _whose(run: RunSummary) -> str:
    if server := run.server_check:
        return f"observed at {server.url} ({server.outcome}) "
    return f"exported as {name_export(run.export_check)}: " if run.export_check else ""


def group_rows(group: SeedGroup) -> Iterator[Row]:
    params = some((f"{key} {shown(value)}" for key, value in group.params.items()), 3)
    seeds = "; ".join(f"{key} {some(values)}" for key, values in group.seeds.items())
    lead: Row = (params or group.stage, seeds, str(len(group.runs)))
    for name, spread in group.figures.items():
        head, _, kind = name.rpartition(".")
        word = percent if kind == "accuracy" and spread.max <= 1 else figure
        if kind == "accuracy" and f"{head}.perplexity" in group.figures:
            name = f"{head}.exact match"
        extent = f"{word(spread.min)} to {word(spread.max)}"
        yield (*lead, name, word(spread.mean), word(spread.stdev), extent)
        lead = ("", "", "")
