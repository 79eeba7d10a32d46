"""`harness evaluate` on adapters from plain PEFT, and on harness's own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from harness.errors import AdapterRefused, HarnessError, UsageError
from harness.evaluation.loading import load_for_scoring
from harness.evaluation.scorers import classify
from harness.identity.adapter import Note
from harness.identity.base import identify_base
from harness.identity.files import digest_file
from harness.identity.weights import digest_tensors, digest_weights
from harness.models.heads import Heads
from harness.models.loading import Base
from harness.training.lora import add_lora, save_adapter
from tests.adapters.zoo import base, edit_config, edit_tensors
from tests.evaluation.bench import (
    ROWS,
    WORDS,
    evaluate,
    harness,
    lay_out,
    predictions,
    results,
    tokens_of,
)

pytestmark = pytest.mark.usefixtures("isolated")
HERE = Path()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_predicts_as(logits_of, head="label", classes="012"):
    """Against one row at a time in float64, wherever that is not a near tie."""
    with torch.no_grad():
        logits = torch.stack([logits_of(tokens_of(text)) for text, _ in ROWS])
    best, second = logits.topk(2).values.T
    clear = (best - second > 0.05).nonzero().flatten().tolist()
    found = [row["predicted"][head] for row in predictions()]
    assert len(clear) > len(ROWS) * 0.6
    assert [found[row] for row in clear] == [classes[logits[row].argmax()] for row in clear]


def with_peft(name):
    return PeftModel.from_pretrained(base(name), "adapter").double()


@pytest.mark.parametrize("name", ["bert", "llama-classifier"])
def test_a_sequence_classifier(name, capsys):
    evaluate(*lay_out(HERE, name, task_type="SEQ_CLS"), "--batch=5")

    peft = with_peft(name)
    assert_predicts_as(lambda tokens: peft(input_ids=tokens).logits[0])
    right = sum(row["predicted"] == row["label"] for row in predictions())
    score = results()["scores"]["label"]
    assert (score["correct"], score["rows"], score["label"]) == (right, 24, "adapted")
    assert set(results()["identities"]) == {"backbone", "label"}
    assert results()["origin"] == "unknown"
    assert "of unknown origin" in capsys.readouterr().out
    assert harness("verify").code == 0


@pytest.mark.parametrize(("name", "task"), [("gpt2", None), ("qwen", "CAUSAL_LM")])
def test_a_language_model_picks_the_likeliest_label(name, task):
    evaluate(*lay_out(HERE, name, task_type=task), "--batch=7")

    peft, labels = with_peft(name), [WORDS.index(label) for label in "012"]
    peft = peft.float() if name == "qwen" else peft
    assert_predicts_as(lambda tokens: peft(input_ids=tokens, use_cache=False).logits[0, -1, labels])
    assert any(row["predicted"] != row["base"] for row in predictions())


def test_the_receipt_records_the_key_mapping():
    arguments = lay_out(HERE, "qwen-wrapper", task_type="CAUSAL_LM", target_modules=["q_proj"])
    # From the folder, transformers would rebuild this tokenizer as Qwen's own kind.
    evaluate(*arguments, "--tokenizer=base/tokenizer.json")
    mapping = {"in_file": "model.language_model.", "in_model": "model."}
    assert results()["install"]["key_mapping"] == mapping


def own_adapter():
    arguments = lay_out(HERE, "qwen-bare")
    shutil.rmtree("adapter")
    bare = base("qwen-bare")
    model = add_lora(Base(bare, "", {}), Heads.on(bare, {"label": 3, "other": 2}), rank=2, alpha=4)
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data.normal_(std=0.1)
    note = Note(
        base=identify_base(Path("base")) | {"tokenizer": digest_file(Path("base/tokenizer.json"))},
        labels={"label": list("210"), "other": list("ab")},
        majority={"label": "1", "other": "a"},
    )
    save_adapter(model, Path("adapter"), note)
    return [*arguments, "--label=label"], model.eval().float()


def test_harness_own_heads_and_their_origin():
    arguments, model = own_adapter()
    Path("adapter").rename("trained")
    copy = ["run", "--name=train", "--output=adapter", "--", "cp", "-r", "trained", "adapter"]
    assert harness(*copy).code == 0

    evaluate(*arguments)

    assert_predicts_as(
        lambda t: model(t, torch.tensor([t.shape[1] - 1]))["label"][0], classes="210"
    )
    assert set(results()["identities"]) == {"backbone", "label", "other"}
    assert results()["install"]["whole_tensors"] == 4
    assert results()["scores"]["label"]["majority_label"] == "1"
    assert results()["origin"]["stage"] == "train"
    assert results()["backends"]["gdn"]["calls"] > 0

    first, note = results()["scores"]["label"], Path("adapter/harness.json")
    renamed = {"labels": {"label": list("012"), "other": list("ab")}}
    note.write_text(json.dumps(json.loads(note.read_text()) | renamed))
    evaluate(*arguments)
    assert results()["scores"]["label"]["identity"] != first["identity"]

    with Path("base/tokenizer.json").open("a") as file:
        file.write(" ")
    with pytest.raises(AdapterRefused, match="tokenizer: trained on"):
        evaluate(*arguments)


def test_the_same_run_repeats_and_each_arithmetic_has_its_own_identity():
    arguments = lay_out(HERE, "bert", task_type="SEQ_CLS")
    evaluate(*arguments)
    first = Path("receipts/score.json").read_bytes()
    evaluate(*arguments)
    assert Path("receipts/score.json").read_bytes() == first

    for name in ("peft", "merged"):
        evaluate(*arguments, f"--arithmetic={name}", f"--name={name}")
        assert results(name)["arithmetic"].startswith(name)
    every = [results(name) for name in ("score", "peft", "merged")]
    assert len({found["scores"]["label"]["identity"] for found in every}) == 3
    assert len({found["logits"] for found in every}) == 3

    edit_config(Path("adapter"), use_dora=True)
    with pytest.raises(AdapterRefused):
        evaluate(*arguments)
    assert Path("receipts/score.json").read_bytes() == first


def test_named_classes():
    arguments = lay_out(HERE, "bert", task_type="SEQ_CLS")
    Path("rows.csv").write_text("text,label\nw1,no\nw2,yes\nw3,NA\nw4,\n")
    with pytest.raises(UsageError, match="--classes"):
        evaluate(*arguments)
    evaluate(*arguments, "--classes=no,yes,maybe")
    assert (results()["scores"]["label"]["rows"], results()["unseen_labels"]) == (3, {"label": 1})


def test_a_wider_base_is_rounded_only_when_asked():
    arguments = lay_out(HERE, "bert", base("bert").float(), task_type="SEQ_CLS")
    with pytest.raises(AdapterRefused, match=r"(?s)stored as F32.*--round-base"):
        evaluate(*arguments)
    evaluate(*arguments, "--round-base")
    assert results()["base"]["loaded"] != results()["base"]["weights"]


def test_tensors_stored_in_fp32_stay_so():
    model = base("qwen")
    layer = model.model.layers[0].linear_attn
    for tensor in (layer.A_log, layer.norm.weight):
        tensor.data = tensor.data.float() + 1e-4
    model.save_pretrained("base")
    loaded = load_for_scoring(Path("base"), "AutoModelForCausalLM", round_base=False)
    assert digest_tensors(loaded.state_dict()) == digest_tensors(model.state_dict())
    assert digest_weights(Path("base")) != digest_tensors(model.bfloat16().state_dict())


def test_fp32_norms_and_an_fp32_head_in_a_bf16_base():
    model = base("bert")
    for name, tensor in model.named_parameters():
        if "LayerNorm" in name or "classifier" in name:
            tensor.data = tensor.data.float()
    evaluate(*lay_out(HERE, "bert", model, task_type="SEQ_CLS"))

    peft = with_peft("bert")
    assert_predicts_as(lambda tokens: peft(input_ids=tokens).logits[0])
    assert results()["base"]["loaded"] == results()["base"]["weights"]


def test_no_receipt_if_a_tensor_changes_during_scoring(monkeypatch):
    compute = classify.compute_logits

    def meddling(forward, *args, **kwargs):
        next(iter(forward.args[0].installed.layers.values())).b.data.add_(1e-3)
        return compute(forward, *args, **kwargs)

    monkeypatch.setattr(classify, "compute_logits", meddling)
    with pytest.raises(HarnessError, match="no score is issued"):
        evaluate(*lay_out(HERE, "bert", task_type="SEQ_CLS"))
    assert not list(HERE.glob("receipts/*")) + list(HERE.glob("artifacts/*/*"))


def test_logits_that_overflow_give_no_score():
    arguments = lay_out(HERE, "bert", task_type="SEQ_CLS")
    edit_tensors(Path("adapter"), lambda tensors: {k: t * 1e30 for k, t in tensors.items()})
    with pytest.raises(HarnessError, match="not finite"):
        evaluate(*arguments)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--base=adapter"], "no config.json"),
        (["--adapter=."], "did you mean adapter"),
        (["--data=absent.csv"], "absent.csv"),
        (["--tokenizer=adapter"], "no tokenizer"),
        (["--arithmetic=exact"], "arithmetic"),
        (["--batch=0"], "batch"),
        (["--graphs"], "cuda"),
        (["--delta=fused"], "cuda"),
        (["--classes=a,b"], "names 2, and the adapter's head has 3"),
        (["--classes=a,a,b"], "distinct"),
        (["--data=long.jsonl"], "row 1 has 600 tokens"),
    ],
)
def test_bad_usage_names_its_cause(more, words):
    arguments = lay_out(HERE, "bert", task_type="SEQ_CLS")
    Path("long.jsonl").write_text(json.dumps({"text": "w1 " * 600, "label": 1}))
    with pytest.raises(UsageError, match=words):
        evaluate(*arguments, *more)


def test_a_score_stops_verifying_when_its_adapter_in_the_project_is_replaced():
    evaluate(*lay_out(HERE, "bert", task_type="SEQ_CLS"))
    assert harness("verify").code == 0
    edit_tensors(Path("adapter"), lambda tensors: {k: 2 * t for k, t in tensors.items()})
    assert harness("verify").code == 1
