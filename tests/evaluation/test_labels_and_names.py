"""A label's tokens are those that follow its text; a base may be on the hub; names stay text."""

import json
from pathlib import Path

import pytest
import transformers as hf
from huggingface_hub import constants
from tokenizers import Tokenizer, models, normalizers, processors

from harness.errors import AdapterRefused, UsageError
from harness.evaluation.report import score_table
from harness.evaluation.scorers.classify import encode_labelled
from harness.receipts.results import ScoreResults
from tests.adapters.zoo import edit_config
from tests.evaluation.bench import evaluate, harness, lay_out, results
from tests.evaluation.hub_cache import COMMIT, put_on_hub

PIECES = ["<s>", "</s>", "?", "_", "a", "y", "n", ":", "_a", "_y", "_n", ":_"]


def tokenizer(template, *merges):
    """As Llama 2's does, it puts a word mark before any text."""
    merges = [*merges, ("_", "a"), ("_", "y"), ("_", "n")]
    core = Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(PIECES)}, merges, unk_token="?")
    )
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("_"), normalizers.Replace(" ", "_")]
    )
    marks = [("<s>", 0), ("</s>", 1)]
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=marks)
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


@pytest.mark.parametrize(
    ("template", "merges", "given", "scored"),
    [
        ("<s> $A", [], "<s> _a :", ["_y", "_n"]),
        ("<s> $A </s>", [], "<s> _a :", ["_y", "_n"]),
        ("$A </s>", [], "_a :", ["_y", "_n"]),
        ("<s> $A", [(":", "_")], "<s> _a", [":_ y", ":_ n"]),
    ],
)
def test_a_label_is_tokenized_with_its_text(template, merges, given, scored):
    rows, start = encode_labelled(tokenizer(template, *merges), "a:", ["y", "n"])
    pieces = [[PIECES[token] for token in row] for row in rows]
    assert {" ".join(row[:start]) for row in pieces} == {given}
    assert [" ".join(row[start:]) for row in pieces] == scored


def test_labels_that_the_tokenizer_cannot_spell_are_refused():
    with pytest.raises(UsageError, match="labels apart"):
        encode_labelled(tokenizer("<s> $A"), "a:", ["é", "è"])


def test_the_table_shows_a_control_character_and_does_not_send_it():
    score = {"rows": 1, "accuracy": 1, "interval": [0, 1], "label": "adapted", "identity": "0"}
    header, row = score_table(ScoreResults.read({"scores": {"é\x1b[2J\n": score}}))
    assert row.startswith(r"é\x1b[2J\n  1")
    assert header.index("rows") == row.index("  1") + 2


@pytest.fixture
def arguments(isolated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lay_out(Path(), "llama", task_type="CAUSAL_LM")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lab/small", "small"])
def test_a_base_on_the_hub(name, arguments, tmp_path, monkeypatch, capsys):
    edit_config(Path("adapter"), base_model_name_or_path=name)
    evaluate(f"--base={tmp_path}/base", *arguments[1:], "--name=local", f"--base-name={name}")
    assert results("local")["base_source"] == {"name": "base"}
    snapshot = put_on_hub(Path("base"), name, monkeypatch)

    evaluate(*arguments, f"--base={name}", "--revision=main")

    assert results()["base_source"] == {"name": name, "revision": COMMIT}
    assert f"{name} at {COMMIT[:12]}" in capsys.readouterr().out
    assert results()["install"]["base_recognised_by"] == "name"
    assert all(results()[key] == results("local")[key] for key in ("base", "logits"))
    assert harness("verify").code == 0
    first = json.loads(Path("receipts/score.json").read_text())["predicate"]
    assert str(tmp_path) not in json.dumps(first)

    # What another program has put in the cache is no part of the base.
    (snapshot / "README.md").write_text("A model")
    (snapshot / "adapter_config.json").write_text("{}")
    evaluate(*arguments, f"--base={name}")
    again = json.loads(Path("receipts/score.json").read_text())["predicate"]
    assert again["inputs"]["artifacts"] == first["inputs"]["artifacts"]
    assert again["results"]["base_source"] == first["results"]["base_source"]

    edit_config(Path("adapter"), revision="b" * 40)
    with pytest.raises(AdapterRefused, match=r"names revision b+, and this is"):
        evaluate(*arguments, f"--base={name}", "--revision=main")
    with pytest.raises(UsageError, match=r"at revision 'b+'"):
        evaluate(*arguments, f"--base={name}")


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--revision=main"], "of a hub name, not of 'base'"),
        (["--base=absent"], "no folder absent; for a hub name, give --revision"),
        (["--base=base/absent"], "no folder base/absent; for a hub name"),
        (["--base=lab/absent"], "no folder lab/absent, and on the hub: cannot fetch"),
    ],
)
def test_a_base_that_is_nowhere(more, words, arguments):
    with pytest.raises(UsageError, match=words):
        evaluate(*arguments, *more)
