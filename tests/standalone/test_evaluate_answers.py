"""`harness evaluate` on adapters that generate: ours, and one from plain PEFT."""

import json
import math
import sys
import time

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.evaluation.metrics import CUT
from tests.standalone.answering import TAUGHT, chat, write_rows
from tests.toy.project import ADAPTER


def evaluate(project, *flags, data="test.jsonl"):
    given = ("--base=base", f"--adapter={ADAPTER}", f"--data={data}", "--threads=1")
    return project.harness("evaluate", *given, *flags)


def scored(project, *flags, **options):
    done = evaluate(project, *flags, "--json", **options)
    assert done.code == 0, done.err
    lines = (project / "artifacts/score/predictions.jsonl").read_text().splitlines()
    return done.json["scores"]["completion"], [json.loads(line) for line in lines]


def texts(rows, column="predicted"):
    return [row[column]["completion"] for row in rows]


def as_anothers(project):
    (project / ADAPTER / "harness.json").unlink()


def test_our_adapter_is_prompted_as_it_was_trained_and_its_metrics_verify(answering):
    score, rows = scored(answering, "--metric=token_f1", "--metric=valid_json")
    assert texts(rows) == [*TAUGHT.values(), "f()", "one two"]
    assert (score["correct"], score["cut_off"]) == (4, 0)
    assert [row["metrics"]["token_f1"] for row in rows] == [1, 1, 1, 1, 0.5]
    assert {name: one["mean"] for name, one in score["metrics"].items()} == {
        "token_f1": 0.9,
        "valid_json": 0.2,
    }
    assert answering.verify().code == 0
    # With no metric to need it, the base is decoded only until it has gone wrong.
    _, brief = scored(answering)
    assert sum(map(len, texts(brief, "base"))) < sum(map(len, texts(rows, "base"))) / 2


def test_a_text_that_is_cut_off_is_marked_and_counted_and_is_no_match(answering):
    score, rows = scored(answering, "--max-new-tokens=3", "--metric=exact_match")
    assert texts(rows)[::3] == ["one" + CUT, "f()" + CUT]
    assert (score["correct"], score["cut_off"], score["metrics"]["exact_match"]["mean"]) == (
        0,
        5,
        0,
    )


def test_a_users_metric_is_among_the_sources_and_verify_says_what_it_left(answering, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("harness.recording.imports._process_start_ns", time.time_ns)
    answering.write("lengths.py", "def gap(text, wanted):\n    return len(wanted) - len(text)\n")
    try:
        score, _ = scored(answering, "--metric=lengths:gap")
    finally:
        sys.modules.pop("lengths")
    assert score["metrics"]["lengths:gap"]["mean"] == 0.4
    verified = answering.verify()
    assert verified.code == 0
    assert ("metric-unchecked", "lengths:gap") in verified.found("remarks")
    answering.edit("lengths.py", " - ", " + ")
    assert ("source", "lengths.py") in answering.verify().found()


def test_anothers_adapter_answers_as_in_transformers(answering):
    as_anothers(answering)
    write_rows(answering / "qa.jsonl", [{"q": q, "a": a} for q, a in TAUGHT.items()])
    columns = ("--prompt=q", "--completion=a")
    score, rows = scored(answering, *columns, data="qa.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(answering / ADAPTER)
    model = AutoModelForCausalLM.from_pretrained(answering / "base", dtype=torch.float32)
    model = PeftModel.from_pretrained(model, answering / ADAPTER)
    stop = tokenizer.convert_tokens_to_ids("</turn>")
    for question, text in zip(TAUGHT, texts(rows), strict=True):
        asked = tokenizer.apply_chat_template(
            chat(question), add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        written = model.generate(asked, do_sample=False, eos_token_id=stop, max_new_tokens=20)
        assert tokenizer.decode(written[0, asked.shape[1] : -1]) == text
    assert score["correct"] == 3
    for other in ("--no-chat", "--chat-template=base/chat_template.jinja"):
        found, _ = scored(answering, *columns, other, "--max-new-tokens=9", data="qa.jsonl")
        assert found["perplexity"] > score["perplexity"]
        assert found["identity"] != score["identity"]


def test_a_base_that_scales_its_logits_in_an_unknown_way_gets_no_perplexity(answering):
    as_anothers(answering)
    config = json.loads((answering / "base/config.json").read_text()) | {"logits_scaling": 8.0}
    granite = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    answering.write("base/config.json", json.dumps(config | granite))
    assert scored(answering, "--generate", "--max-new-tokens=2")[0]["perplexity"] > 1
    # Llama ignores the value.
    answering.write("base/config.json", json.dumps(config))
    assert "changes its logits in a way" in evaluate(answering, "--generate").err


def test_plain_text_is_scored_whole_and_nothing_is_decoded(answering):
    as_anothers(answering)
    config = json.loads((answering / "base/config.json").read_text())
    answering.write("base/config.json", json.dumps(config | {"max_position_embeddings": 8}))
    write_rows(answering / "text.jsonl", [{"text": "xyz"}, {"text": "x" * 20}])
    score, rows = scored(answering, "--format=text", data="text.jsonl")
    assert ([row["tokens"] for row in rows], texts(rows)) == ([3, 20], [None, None])
    assert score["perplexity"] == pytest.approx(math.exp(sum(r["nll"] for r in rows) / 23), 1e-5)
    assert "accuracy" not in score
    assert answering.verify().code == 0
    assert "completion.perplexity" in answering.harness("audit").out


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--metric=bleu", "'bleu' is no metric"),
        ("--metric=absent:f", "No module named 'absent'"),
        ("--label=chat", "classes and labels have no use"),
        ("--prompt=q", "it has no 'q' (found: chat); name yours with --prompt and --completion"),
        ("--format=text", "cannot score plain text"),
        ("--format=csv", "expected 'messages' or"),
        ("--no-chat", "another format"),
        ("--chat-template=base/chat_template.jinja", "chat_template: trained with"),
    ],
)
def test_bad_usage_names_its_cause(answering, monkeypatch, flag, words):
    monkeypatch.setattr(sys, "path", [*sys.path])
    done = evaluate(answering, flag)
    assert done.code in (1, 2)
    assert words in done.err
    assert not (answering / "receipts/score.json").exists()
