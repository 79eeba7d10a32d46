"""The sums behind a verdict, on numbers that can be checked by eye."""

import pytest

from harness.evaluation.metrics import CUT
from harness.evaluation.reference import Place, ReferenceRow, Token
from harness.receipts.results import Score
from harness.serving.divergence import bound_for, divergence
from harness.serving.model import NotGiven
from harness.serving.scoring import find_drops, find_flipped, too_far

PLACE = Place(1, [Token(7, -1.0, ["a"]), Token(8, -2.0, [" b", "Ġb"])], [Token(9, -1.0, [])], [])
ROW = ReferenceRow("r", [1, 7], [PLACE])


@pytest.mark.parametrize(
    ("listed", "nats", "unlisted"),
    [
        ({7: -1.0, 8: -2.0, 9: -3.0}, 0, 0),
        ({7: -4.0, 8: -6.0}, 12.5**0.5, 0),
        ({"a": -1.0, "Ġb": -3.0}, 0.5**0.5, 0),
        # A token that is left out is no likelier than the last one listed.
        ({7: -1.0, 9: -5.0}, 4.5**0.5, 0.5),
        ({7: -1.0}, 0, 0.5),
    ],
)
def test_the_divergence_is_a_root_mean_square(listed, nats, unlisted):
    found = divergence([ROW], [[listed]])
    assert (found.nats, found.unlisted) == (pytest.approx(nats, abs=1e-6), unlisted)


def test_an_empty_list_gives_no_divergence():
    with pytest.raises(NotGiven, match="text alone proves nothing"):
        divergence([ROW], [[{}]])


def test_the_bound_is_set_by_the_worst_rows_that_could_be_drawn():
    exact, off = [{7: -1.0, 8: -2.0}], [{7: -1.2, 8: -2.2}]
    assert bound_for([ROW] * 32, [exact] * 24 + [off] * 8) == pytest.approx(0.3)
    assert bound_for([ROW] * 32, [exact] * 32) == 0.02


def test_a_row_flips_unless_it_only_goes_on_from_a_text_that_was_cut():
    pairs = [("yes", "yes"), ("no", "yes"), ("yes", "no"), ("non", f"no{CUT}"), ("x", "z")]
    rows = [
        {"id": str(n), "label": {"h": "yes"}, "predicted": {"h": now}, "cut_off": False}
        for n, (now, _) in enumerate(pairs)
    ]
    flipped = find_flipped(rows, [was for _, was in pairs], "h")
    assert (flipped.ids, flipped.gained, flipped.lost) == (["1", "2", "4"], 1, 1)


def test_answers_that_no_longer_stop_are_a_drop():
    native, found = (Score.read({"rows": 10, "cut_off": cut}) for cut in (1, 4))
    assert find_drops(native, found) == {"cut_off": 0.3}


def test_a_worse_perplexity_fails_where_no_answer_matches_exactly():
    native, found = (Score.read({"accuracy": 0.0, "perplexity": x}) for x in (1.9, 2.0))
    drops = find_drops(native, found)
    assert drops == {"accuracy": 0, "perplexity": 0.05}
    assert [len(list(too_far(drops, allowed))) for allowed in (0.05, 0.049)] == [0, 1]
