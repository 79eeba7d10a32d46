"""A classifier's bundle. tests/publish has the rest, on a run that the last release stored."""

import pytest

from harness.project.layout import PREDICTIONS, TEST_ROWS
from tests.evaluation.bench import torch_settings_kept
from tests.publish.bundles import contents, forge, read_rows, run_the_card
from tests.toy.project import ADAPTER, Scratch

pytestmark = pytest.mark.xdist_group("own")


def test_the_cards_lines_load_its_heads_and_give_the_scored_labels(own, own_finished, tmp_path):
    done = Scratch(own).harness("bundle", "-o", tmp_path / "out")
    assert done.code == 0, done
    trained = {path.name: path.read_bytes() for path in (own / ADAPTER).iterdir()}
    trained["evidence/model-README.md"] = trained.pop("README.md")
    assert "chat_template.jinja" in trained
    assert trained.items() <= contents(tmp_path / "out").items()
    rows = list(zip(read_rows(own / TEST_ROWS), read_rows(own / PREDICTIONS), strict=True))
    by_answer = {str(scored["predicted"]): (row["text"], scored) for row, scored in rows}
    assert len(by_answer) > 1
    for text, scored in by_answer.values():
        with torch_settings_kept():
            answer = run_the_card(tmp_path / "out", BASE=own_finished.parent / "base", TEXT=text)
        assert answer == scored["predicted"]
    (tmp_path / "out/chat_template.jinja").unlink()
    forge(
        tmp_path / "out", evaluate=lambda x: x.inputs.sources.pop(f"{ADAPTER}/chat_template.jinja")
    )
    assert Scratch(own).verify(tmp_path / "out").found() == {("digest", "tokenizer")}
