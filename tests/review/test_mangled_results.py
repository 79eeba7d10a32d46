"""A receipt's results may be any JSON. No review ends in a traceback, or passes a false score."""

import copy
import random

import pytest

JUNK = [None, True, 0, -1.5, "", "text", [], ["a", 1], [{}], {}, {"a": None}, {"a": {"a": []}}]


def places(value, above=()):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield (*above, key)
            yield from places(value[key], (*above, key))


def replaced(results, place, value):
    inner = results = copy.deepcopy(results)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    return results


def every_kind_of_result(job):
    """As if one stage had gated, trained in segments, and scored."""
    gate = job.receipt("gate")
    backends = {"conv": {"backend": "torch", "calls": 2}}
    segment = {"first": 1, "last": 2, "runtime": {"device": "cpu"}}
    segment |= {"gates": {"gate": gate.id}, "backends": backends}
    more = {"stretches": [segment], "backends": backends, "base_source": {"name": "base"}}
    return gate.results | job.receipt("train").results | job.receipt("evaluate").results | more


@pytest.mark.parametrize("stage", ["train", "evaluate"])
def test_no_mangled_result_ends_in_a_traceback(job, stage):
    draw, sound, receipt = random.Random(stage), every_kind_of_result(job), f"receipts/{stage}.json"
    for _ in range(12):
        results = sound
        for _ in range(6):
            results = replaced(results, draw.choice(list(places(results))), draw.choice(JUNK))
        job.reissue(stage, results=results)
        for command in (["verify"], ["diff"], ["audit"], ["audit", receipt, "--markdown"]):
            assert job.harness(*command).code in (0, 1, 2, 3)


@pytest.mark.parametrize("key", ["rows", "accuracy", "interval", "identity", "unheard_of"])
def test_a_mangled_figure_of_a_score_is_a_finding(job, key):
    sound = job.receipt("evaluate").results
    for value in ("text", [{}], {"a": None}):
        job.reissue("evaluate", results=replaced(sound, ("scores", "size", key), value))
        assert f"scores.size.{key}" in {name for _, name in job.verify().found()}


def test_a_score_that_is_no_object_is_said_to_be_unchecked(job):
    results = replaced(job.receipt("evaluate").results, ("scores", "size"), 0.99)
    job.reissue("evaluate", results=results)
    assert ("not-recomputed", "scores") in job.verify().found("remarks")
