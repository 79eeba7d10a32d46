"""A classifier's bundle. tests/publish has the rest, on a run that the last release stored."""

import pytest

from harness.project.layout import PREDICTIONS, TEST_ROWS
from tests.evaluation.bench import torch_settings_kept
from tests.publish.bundles import read_rows, run_the_card
from tests.toy.project import Scratch

pytestmark = pytest.mark.xdist_group("own")


def test_the_cards_lines_load_its_heads_and_give_the_scored_labels(own, own_finished, tmp_path):
    done = Scratch(own).harness("bundle", "-o", tmp_path / "out")
    assert done.code == 0, done
    rows = list(zip(read_rows(own / TEST_ROWS), read_rows(own / PREDICTIONS), strict=True))
    by_answer = {str(scored["predicted"]): (row["text"], scored) for row, scored in rows}
    assert len(by_answer) > 1
    for text, scored in by_answer.values():
        with torch_settings_kept():
            answer = run_the_card(tmp_path / "out", BASE=own_finished.parent / "base", TEXT=text)
        assert answer == scored["predicted"]
