"""The wording of scores: of one head, of a run in a table, and of runs that differ in seed."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.cli.render.text import Row, percent, shown, some

Values = Mapping[str, Any]

SCORE_HEADER = ("date", "where", "stage", "receipt", "adapter", "gates", "scores")
GROUP_HEADER = ("params", "seeds", "runs", "figure", "mean", "st. dev.", "range")
_GATED = {True: "gated", False: "ungated", None: "unknown"}


def measure(score: Values) -> str:
    return "exact match" if "perplexity" in score else "accuracy"


def figure(value: Any) -> str:
    return f"{value:#.4g}".removesuffix(".") if type(value) in (int, float) else shown(value)


def describe_score(head: str, score: Values) -> str:
    text = f"{head} {measure(score)} {percent(score.get('accuracy'))}"
    if isinstance(interval := score.get("interval"), list):
        text += f" ({' to '.join(map(percent, interval))})"
    if "base_accuracy" in score:
        text += f", without the delta {percent(score['base_accuracy'])}"
    if "perplexity" in score:
        text += f", perplexity {figure(score['perplexity'])}"
    if "base_perplexity" in score:
        text += f", without the delta {figure(score['base_perplexity'])}"
    if "identity" in score:
        text += f", {shown(score.get('label'))} identity {shown(score['identity'])}"
    return text


def brief_score(score: Values) -> str:
    accuracy = percent(score.get("accuracy"))
    if "perplexity" not in score:
        return accuracy
    return f"exact match {accuracy}, perplexity {figure(score['perplexity'])}"


def score_row(run: Values) -> Row:
    heads = [
        f"{head} {brief_score(score)}"
        + (f" (validation {brief_score(held)})" if (held := run["validation"].get(head)) else "")
        for head, score in run["scores"].items()
        if "accuracy" in score  # or its figures are among the metrics
    ]
    heads += [f"{name} {shown(value)}" for name, value in run["metrics"].items()]
    place = run["experiment"] or (run["commit"] or "")[:8]
    marks = [mark for mark in ("current", "kept") if run[mark]]
    declared = " (declared)" if run["adapter"] and not run["adapter_observed"] else ""
    return (
        run["date"] or "uncommitted",
        " ".join([place, *marks]).strip(),
        run["stage"],
        run["id"][:8],
        shown(run["adapter"]) + declared,
        _GATED[run["gated"]],
        some(heads, 6) if run["verdict"] == "pass" else "verdict fail",
    )


def group_rows(group: Values) -> Iterator[Row]:
    params = some((f"{key} {shown(value)}" for key, value in group["params"].items()), 3)
    seeds = "; ".join(f"{key} {some(values)}" for key, values in group["seeds"].items())
    lead: Row = (params or group["stage"], seeds, str(len(group["runs"])))
    for name, spread in group["figures"].items():
        head, _, kind = name.rpartition(".")
        word = percent if kind == "accuracy" and spread["max"] <= 1 else figure
        if kind == "accuracy" and f"{head}.perplexity" in group["figures"]:
            name = f"{head}.exact match"
        extent = f"{word(spread['min'])} to {word(spread['max'])}"
        yield (*lead, name, word(spread["mean"]), word(spread["stdev"]), extent)
        lead = ("", "", "")
