from collections import Counter
from fractions import Fraction
from itertools import combinations

import pytest

from harness.errors import UsageError
from harness.spot_check.intervals import CONFIDENCE, detection, parse_span, sample, within
from harness.training.snapshots import require_few_snapshots, snapshot_steps

STEPS = [0, 4, 8, 9, 10]


@pytest.mark.parametrize("total", [1, 2, 7, 11])
def test_the_chances_are_those_of_counting_every_sample(total):
    for sampled in range(1, total + 1):
        samples = list(combinations(range(total), sampled))
        chances = [
            Fraction(sum(min(one) < forged for one in samples), len(samples))
            for forged in range(total + 1)
        ]
        found = detection(sampled, total)
        assert (found.confidence, found.single) == (chances[found.forged], chances[1])
        assert chances[found.forged - 1] < CONFIDENCE <= found.confidence


def test_a_sample_favours_no_interval_and_repeats_none():
    draws = [sample(STEPS, 2, seed) for seed in range(2000)]
    counts = Counter(interval for draw in draws for interval in set(draw))
    assert counts.keys() == {(0, 4), (4, 8), (8, 9), (9, 10)}
    assert counts.total() == 4000
    assert all(900 < count < 1100 for count in counts.values())
    assert sample(STEPS, 9, 0) == within(STEPS, (0, 10))


@pytest.mark.parametrize("text", ["4", "8:4", "4:4", "-4:8", "4:8:9", "a:b", "\u0664:8", ""])
def test_a_span_is_two_rising_numbers(text):
    assert parse_span("4:8") == (4, 8)
    with pytest.raises(UsageError, match="two rising step numbers"):
        parse_span(text)


@pytest.mark.parametrize(("span", "nearest"), [((3, 8), "0 and 4"), ((4, 11), "10")])
def test_a_span_ends_at_snapshots(span, nearest):
    assert within(STEPS, (4, 9)) == [(4, 8), (8, 9)]
    with pytest.raises(UsageError, match=f"the nearest: {nearest}$"):
        within(STEPS, span)


def test_the_snapshots_reach_from_the_start_to_the_end_and_are_not_too_many():
    assert snapshot_steps(4, 10, kept=9) == STEPS
    assert snapshot_steps(4, 8, kept=8) == [0, 4, 8]
    assert snapshot_steps(50, 8, kept=8) == [0, 8]
    require_few_snapshots(3, 3000)
    with pytest.raises(UsageError, match="set it to 4 or more"):
        require_few_snapshots(3, 3001)
