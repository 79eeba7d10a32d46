"""Which intervals between snapshots to replay, and what that choice would have caught."""

import random
import re
from bisect import bisect
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from math import comb

from attrs import frozen

from harness.errors import UsageError

Interval = tuple[int, int]
"""From the state after one step to the state after a later one."""
CONFIDENCE = Fraction(95, 100)


@frozen
class Detection:
    forged: int
    """The fewest forged intervals that a sample finds with `CONFIDENCE`."""
    confidence: Fraction
    """The exact chance of that."""
    single: Fraction
    """The chance of finding one lone forged interval."""


def sample(steps: Sequence[int], count: int, seed: int) -> list[Interval]:
    """Each interval is as likely as any other. With fewer than `count`, it gives them all."""
    intervals = list(pairwise(steps))
    return sorted(random.Random(seed).sample(intervals, min(count, len(intervals))))


def parse_span(text: str) -> Interval:
    span = re.fullmatch(r"([0-9]{1,12}):([0-9]{1,12})", text)
    if not span or int(span[1]) >= int(span[2]):
        raise UsageError(f"--steps is {text!r:.40}: give two rising step numbers, as in 50:100")
    return int(span[1]), int(span[2])


def within(steps: Sequence[int], span: Interval) -> list[Interval]:
    for step in span:
        if step not in steps:
            place = bisect(steps, step)
            near = " and ".join(map(str, steps[place - 1 : place + 1]))
            raise UsageError(
                f"--steps: there is no snapshot after step {step}; the nearest: {near}"
            )
    return list(pairwise(step for step in steps if span[0] <= step <= span[1]))


def detection(sampled: int, total: int) -> Detection:
    def chance(forged: int) -> Fraction:
        return 1 - Fraction(comb(total - forged, sampled), comb(total, sampled))

    forged = next(count for count in range(1, total + 1) if chance(count) >= CONFIDENCE)
    return Detection(forged, chance(forged), chance(1))
