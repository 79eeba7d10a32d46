"""The outcome of `harness replay --sample`, which is never called the same bits."""

import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from harness.cli.render.findings import rows_of
from harness.cli.render.text import aligned, count, some
from harness.spot_check.intervals import detection

if TYPE_CHECKING:
    from harness.spot_check.check import SpotCheck


def spot_check_lines(report: "SpotCheck", seed: int | None, *, is_drawn: bool) -> list[str]:
    """`seed` is None if the intervals were named. `is_drawn` says that nobody could know it."""
    lines = aligned(rows_of([*report.findings, *report.remarks]))
    if not report.intervals:
        return lines
    failed = sum(finding.kind == "interval" for finding in report.findings)
    spans = some([f"{first}:{last}" for first, last in report.replayed], 10) or "none"
    share = f"{len(report.replayed)} of {count(report.intervals, 'interval')}"
    by_seed = "" if seed is None else f", picked by the seed {seed}"
    lines.append(f"replayed {share}{by_seed}: {spans}")
    if report.findings:
        return [*lines, f"{failed} of those did not hold"] if failed else lines
    lines.append(
        "each gave the recorded steps and state; the start follows from the seed, and the adapter "
        f"is the state after step {report.kept_step}"
    )
    lines.append("the training rows and the base were taken as the receipt names them")
    if len(report.replayed) == report.intervals:
        return lines
    if seed is None:
        return [*lines, "this says nothing of the other intervals"]
    odds = detection(len(report.replayed), report.intervals)
    lines.append(
        f"a forgery in {odds.forged} or more of the {report.intervals} "
        f"({math.ceil(100 * odds.forged / report.intervals)}%) would have been caught with "
        f"{_percent(odds.confidence)} confidence, and one in a single interval with "
        f"{_percent(odds.single)}"
    )
    return lines + ([] if is_drawn else ["that holds only if the author could not know the seed"])


def spot_check_json(report: "SpotCheck", seed: int | None) -> dict[str, Any]:
    caught = None
    if seed is not None and report.replayed and not report.findings:
        odds = detection(len(report.replayed), report.intervals)
        caught = {"forged": odds.forged, "share": odds.forged / report.intervals}
        caught |= {"confidence": float(odds.confidence), "single": float(odds.single)}
    return {
        "commit": report.commit,
        "intervals": report.intervals,
        "replayed": report.replayed,
        "seed": seed,
        "kept_step": report.kept_step,
        "detection": caught,
    }


def _percent(chance: Fraction) -> str:
    """Rounded down, so that it never promises more."""
    return f"{math.floor(1000 * chance) / 10:g}%"
