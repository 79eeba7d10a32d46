"""Bundles of a model that answers chats, and of its export."""

import pytest

from harness.project.layout import PREDICTIONS, TEST_ROWS
from tests.evaluation.bench import torch_settings_kept
from tests.publish.bundles import contents, read_rows, run_the_card
from tests.serving.conftest import MODEL

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("served")]


def test_the_cards_lines_give_the_scored_answers_with_plain_peft(project, exported, tmp_path):
    done = project.harness("bundle", "-o", tmp_path / "out", "--json")
    assert done.code == 0, done
    assert "answers, expected and written" in done.json["text"]["predictions"][0]
    prompts = {row["id"]: row["prompt"] for row in read_rows(project / TEST_ROWS)}
    right = [row for row in read_rows(project / PREDICTIONS) if row["predicted"] == row["label"]]
    row = next(row for row in right if row["base"] != row["label"])
    with torch_settings_kept():
        base = exported.root.with_name("project-base")
        answer = run_the_card(tmp_path / "out", BASE=base, TEXT=prompts[row["id"]])
    assert answer == row["predicted"]["completion"]


def test_an_export_is_bundled_under_its_own_score_and_without_its_prompts(project, right, tmp_path):
    assert project.harness("check-server", right).code == 0
    out = tmp_path / "out"
    assert project.harness("bundle", MODEL, "-o", out).code == 0
    own, native = (project.receipt(x).scoring.scores["completion"] for x in ("export", "evaluate"))
    held = contents(out)
    assert held["adapter.gguf"] == (project / MODEL / "adapter.gguf").read_bytes()
    assert [name for name in held if "questions" in name or "reference" in name] == []
    for name in ("README.md", "bom.cdx.json"):
        assert [str(x.perplexity).encode() in held[name] for x in (own, native)] == [True, False]
    [trace] = project.harness("audit", out, "--json").json["traces"]
    assert trace["scores"]["completion"] == own.as_json()
    # A server's address is for the project's own report, and not for a hub.
    assert project.harness("report", "-o", tmp_path / "page.html").code == 0
    pages = (tmp_path / "page.html").read_text(), held["report.html"].decode()
    assert [("gguf-lora" in page, right in page) for page in pages] == [(True, True), (True, False)]
    (project / MODEL / "README.md").write_text("Edited")
    assert project.harness("bundle", MODEL, "-o", out).code == 1
