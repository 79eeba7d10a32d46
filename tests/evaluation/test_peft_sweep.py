"""`harness evaluate` gives PEFT's own logits, across architectures and PEFT's ways to save."""

import json
import os
from itertools import product
from pathlib import Path

import pytest
import torch

from harness import install_adapter
from harness.errors import AdapterRefused, HarnessError
from tests.adapters.zoo import PREFIX, adapt, base, edit_config, edit_tensors, refusal, run
from tests.evaluation.bench import results
from tests.evaluation.families import DECODERS, FAMILIES, SAVES, error, prepare, scored

pytestmark = [pytest.mark.usefixtures("isolated"), pytest.mark.filterwarnings("ignore")]
ADAPTER = Path("adapter")
QUICK = [
    ("mistral", "CAUSAL_LM", "all-linear"),
    ("qwen2", "CAUSAL_LM", "grown-embedding"),
    ("qwen3", "CAUSAL_LM", "whole-with-embeddings"),
    ("qwen3_5_text", "CAUSAL_LM", "biases"),
    ("qwen3_5", "CAUSAL_LM", "text-only"),
    ("qwen3_5", "CAUSAL_LM", "grown-whole"),
    ("qwen3_5", "SEQ_CLS", "all-linear"),
    ("gemma3", "CAUSAL_LM", "all-linear"),
    ("gemma3", "SEQ_CLS", "all-linear"),
    ("phi", "CAUSAL_LM", "grown-delta"),
    ("gpt2", "CAUSAL_LM", "shrunk"),
    ("gpt_neox", "CAUSAL_LM", "no-task"),
    ("falcon", "SEQ_CLS", "all-linear"),
    ("bert", "SEQ_CLS", "all-linear"),
    ("roberta", "SEQ_CLS", "grown"),
]
WHOLE = [
    *product(DECODERS, ["CAUSAL_LM"], ["all-linear", "whole-with-embeddings", "grown-delta"]),
    *product([name for name in FAMILIES if name != "granite"], ["SEQ_CLS"], ["all-linear"]),
    *product(["llama", "qwen2", "qwen3_5"], ["CAUSAL_LM"], SAVES),
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# The whole sweep takes minutes: WHOLE_SWEEP=1 pytest tests/evaluation/test_peft_sweep.py
@pytest.mark.parametrize(
    ("family", "task", "save"), sorted({*QUICK, *WHOLE}) if os.getenv("WHOLE_SWEEP") else QUICK
)
def test_the_logits_are_pefts(family, task, save):
    expected, without_delta = prepare(family, task, save)
    assert error(scored(), expected) < min(0.03, error(without_delta, expected) / 4)


def test_a_vision_tower_that_is_left_out_and_a_resized_vocabulary_are_reported(capsys):
    prepare("qwen3_5", "CAUSAL_LM", "grown")
    scored()
    assert results()["install"]["left_out"] == {"visual": 20}
    assert results()["install"]["vocabulary"] == {"stored": 61, "trained": 64}
    said = capsys.readouterr().out
    assert "20 tensors for the vision tower" in said
    assert "resized from 61 to 64" in said

    targets = json.loads((ADAPTER / "adapter_config.json").read_text())["target_modules"]
    edit_config(ADAPTER, target_modules=[*targets, "w_proj"])
    with pytest.raises(AdapterRefused, match=r"match nothing in this base\n    w_proj\n  A"):
        scored()


@pytest.mark.parametrize(
    ("save", "key"),
    [
        ("whole-with-embeddings", "lm_head.original_module.weight"),
        ("grown", "model.embed_tokens.weight"),
        ("grown-whole", "model.embed_tokens.original_module.weight"),
    ],
)
def test_a_saved_copy_of_other_weights_tells_of_another_base(save, key):
    prepare("llama", "CAUSAL_LM", save)
    edit_tensors(ADAPTER, lambda tensors: tensors[PREFIX + key][5].add_(1))
    with pytest.raises(AdapterRefused, match=f"(?s){key}.*another base"):
        scored()


def test_new_tokens_that_were_not_saved_are_not_made_up():
    prepare("qwen2", "CAUSAL_LM", "grown-embedding")
    edit_tensors(ADAPTER, lambda tensors: tensors.pop(f"{PREFIX}lm_head.weight"))
    with pytest.raises(AdapterRefused, match="new rows of lm_head were not saved"):
        scored()


def test_a_pooler_that_nobody_saved_is_the_cause():
    prepare("deberta-v2", "SEQ_CLS", "all-linear")
    edit_config(ADAPTER, modules_to_save=["classifier"], exclude_modules=".*pooler.*")
    edit_tensors(ADAPTER, lambda tensors: {k: t for k, t in tensors.items() if "pooler" not in k})
    with pytest.raises(AdapterRefused, match=r"randomly initialised\n    pooler.dense"):
        scored()


def test_a_copy_that_went_through_fp16_is_still_the_bases():
    model = base("llama")
    model.lm_head.weight.data[0, 0] = 1e-9
    adapt(model, ADAPTER, target_modules=["q_proj"])
    copy = {f"{PREFIX}lm_head.weight": model.lm_head.weight.data.half()}
    edit_tensors(ADAPTER, lambda tensors: tensors | copy)
    assert install_adapter(model, ADAPTER).details["copies_of_base"] == list(copy)


def test_an_adapter_of_the_tower_alone_is_refused_for_that():
    adapt(base("qwen-wrapper"), ADAPTER, target_modules=["qkv"])
    assert "vision tower alone" in refusal(base("qwen"), ADAPTER)


def test_a_tower_may_stay_idle_only_as_a_whole():
    adapt(model := base("qwen-wrapper"), ADAPTER, target_modules=["q_proj", "qkv", "linear_fc1"])
    installed = install_adapter(model, ADAPTER)
    nothing = {"base": {}, "config": {}, "runtime": {}, "sources": {}}
    run(model)
    assert installed.identities({"all": []}, **nothing)
    model.model.visual.blocks[0].attn.qkv(torch.ones(1, 16).bfloat16())
    with pytest.raises(HarnessError, match="never ran"):
        installed.identities({"all": []}, **nothing)
