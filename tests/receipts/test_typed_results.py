"""Results as values: what a writer builds is what a receipt holds, and reading loses nothing."""

import json
from pathlib import Path

import pytest
from attrs import evolve, has
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.receipts.results import (
    GateResults,
    LmEvalResults,
    ScoreResults,
    Segment,
    TrainingResults,
)

ROOT = Path(__file__).parents[2]
KINDS = {
    "parity": GateResults,
    "repeat": GateResults,
    "train": TrainingResults,
    "evaluate": ScoreResults,
}
COMMITTED = [
    path
    for folder in (ROOT, *sorted(ROOT.glob("examples/*")))
    for path in sorted(folder.glob("receipts/*.json"))
    if path.stem in KINDS
]


def built(value):
    """As a writer would have built it: from its fields alone."""
    if has(type(value)):
        names = [one.name for one in value.__attrs_attrs__ if one.init]
        changes = {name: built(getattr(value, name)) for name in names}
        return evolve(value, **changes)
    if isinstance(value, dict):
        return {key: built(item) for key, item in value.items()}
    return list(map(built, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("path", COMMITTED, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_fields_alone_give_the_json_of_a_committed_receipt(path):
    stored = json.loads(path.read_text())["predicate"]["results"]
    results = built(KINDS[path.stem].read(stored))
    assert results.stored is None
    assert results.extra.keys() <= {"chat_template", "portable"}
    assert json.dumps(results.as_json(), sort_keys=True) == json.dumps(stored, sort_keys=True)


def test_segments_are_stored_as_stretches_and_one_without_a_plan_says_null():
    training = evolve(TrainingResults.read({}), segments=[evolve(Segment.read({}), first=1)])
    (stored,) = training.as_json()["stretches"]
    assert (stored["first"], stored["plan"]) == (1, None)
    assert TrainingResults.read(training.as_json()).segments == training.segments


def test_a_value_of_another_type_is_not_coerced():
    training = TrainingResults.read({"repeatable": 0, "adapter": 7, "steps": True, "base": "x"})
    assert (training.repeatable, training.adapter) == (None, None)
    assert (training.steps, training.base) == (0, {})


def test_a_malformed_score_keeps_its_place_beside_the_others():
    results = ScoreResults.read({"scores": {"bare": 0.5, "topic": {"accuracy": "NaN"}}})
    assert results.scores["bare"].malformed
    assert {head: score.accuracy for head, score in results.heads.items()} == {"topic": "NaN"}


KEYS = st.sampled_from(
    ["gates", "scores", "stretches", "validation", "backends", "origin", "worst", "interval", "a"]
)
JSON = st.recursive(
    st.sampled_from([None, True, 0, 0.5, "", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYS, JSON, max_size=4))
def test_any_results_are_read_and_given_back_as_they_were(stored):
    for kind in (GateResults, TrainingResults, ScoreResults, LmEvalResults):
        assert kind.read(stored).as_json() == stored
