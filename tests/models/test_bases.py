"""A user's checkpoint: what identifies it, what loads, and what its adapter and proxy are like."""

import pytest
import torch
import transformers as hf
from peft import PeftModel
from safetensors.torch import load_file, save_file

from harness import install_adapter
from harness.config import Runtime
from harness.errors import AdapterRefused, UsageError
from harness.evaluation.config import Evaluate
from harness.evaluation.scorers.classify import OwnHeads
from harness.evaluation.scorers.interface import Adapted
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import MODEL, plan, run_job
from harness.identity.adapter import Note
from harness.identity.base import identify_base
from harness.identity.weights import digest_tensors
from harness.models.families import family_of
from harness.models.heads import Heads
from harness.models.loading import load_base, load_config, read_text_config
from harness.models.placement import Placement
from harness.models.shapes import read_shapes
from harness.tasks.classify import ClassifyFormat, LabelledText
from harness.training.lora import add_lora, save_adapter, trainable
from tests.adapters.zoo import distance
from tests.evaluation.bench import torch_settings_kept
from tests.models.checkpoints import (
    byte_tokenizer,
    edit_config,
    store,
    write_checkpoint,
    write_proxy,
)

TOKENS = torch.arange(3, 12)[None]
TEXT_MODEL = "model.language_model."
REMOTE_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({witness!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_wrapper_loads_as_its_text_model_with_fp32_tensors_kept(tmp_path):
    stored = write_checkpoint(tmp_path, "wrapper")
    text = {k.removeprefix(TEXT_MODEL): v for k, v in stored.items() if k.startswith(TEXT_MODEL)}
    base = load_base(tmp_path)
    assert {tensor.dtype for tensor in text.values()} == {torch.float32, torch.bfloat16}
    assert base.identify()["loaded"] == digest_tensors(text)
    assert identify_base(tmp_path)["weights"] == digest_tensors(stored)
    assert base.left_out == {"lm_head": 1, "mtp": 1, "visual": len(stored) - len(text) - 2}


def test_a_base_is_the_same_in_any_shards_and_another_with_another_tokenizer(tmp_path):
    stored = write_checkpoint(tmp_path, "llama")
    first = identify_base(tmp_path)
    store(tmp_path, stored, shards=3)
    (tmp_path / "README.md").write_text("no part of it")
    save_file({"other.layout": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    assert identify_base(tmp_path) == first
    (tmp_path / "chat_template.jinja").write_text("another")
    assert [part for part, found in identify_base(tmp_path).items() if found != first[part]] == [
        "tokenizer"
    ]
    next(tmp_path.glob("*00002-of*")).unlink()
    with pytest.raises(UsageError, match=r"lacks model\.safetensors-00002-of-00003"):
        identify_base(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"layers\.1.*leaves no place"),
        ({"num_hidden_layers": 3}, "lacks 9 of the base's tensors"),
        ({"intermediate_size": 64}, "lacks 6 of the base's tensors"),
        ({"model_type": "bert"}, "is no causal decoder"),
        ({"model_type": "minimax"}, "linear_attention layers, whose kernels have no gate"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"model_type": "unheard-of"}, "cannot read the base's config.json"),
    ],
)
def test_a_base_that_does_not_fit_its_config_or_the_pipeline_is_refused(tmp_path, changes, message):
    write_checkpoint(tmp_path, "llama")
    edit_config(tmp_path, **changes)
    with pytest.raises(UsageError, match=message):
        load_base(tmp_path)


def test_an_adapter_in_the_bases_folder_is_refused(tmp_path):
    write_checkpoint(tmp_path, "llama")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(UsageError, match="move the adapter"):
        identify_base(tmp_path)


def test_a_tokenizers_own_code_is_part_of_the_base(tmp_path):
    write_checkpoint(tmp_path, "llama")
    (tmp_path / "own.py").touch()
    assert "code" not in identify_base(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.T"]}}')
    assert "code" in identify_base(tmp_path)


def test_a_wrapper_ties_its_output_layer_by_its_own_setting(tmp_path):
    stored = write_checkpoint(tmp_path, "wrapper")
    store(tmp_path, {key: t for key, t in stored.items() if key != "lm_head.weight"}, shards=1)
    with pytest.raises(UsageError, match=r"lm_head\.weight"):
        load_base(tmp_path, head=True)
    edit_config(tmp_path, tie_word_embeddings=True)
    base = load_base(tmp_path, head=True)
    assert torch.equal(base.model.lm_head.weight, stored[f"{TEXT_MODEL}embed_tokens.weight"])


def test_a_row_wider_than_the_bases_window_is_not_scored(tmp_path):
    trained_adapter(tmp_path, "llama")
    model = load_base(tmp_path / "base").model
    model.config.sliding_window = 8
    adapted = Adapted(model, install_adapter(model, tmp_path / "adapter"), Evaluate(), "cpu")
    scorer = OwnHeads({"a.b": ["x", "y"]}, ClassifyFormat(byte_tokenizer(), 99), tmp_path, 0)
    with pytest.raises(UsageError, match="row 7 has 9 tokens; the base takes 1 to 8"):
        scorer.predict(adapted, [LabelledText("7", "123456789", {"a.b": "x"})], baseline=False)


def test_an_fp32_base_is_rounded_only_when_asked(tmp_path):
    stored = write_checkpoint(tmp_path, "llama")
    store(tmp_path, {key: tensor.float() for key, tensor in stored.items()}, shards=1)
    with pytest.raises(UsageError, match=r"model\.round_to_bf16"):
        load_base(tmp_path)
    assert load_base(tmp_path, round_to_bf16=True).model.dtype == torch.bfloat16


def test_remote_code_runs_only_when_allowed_and_is_part_of_the_base(tmp_path, monkeypatch):
    base, witness = tmp_path / "base", tmp_path / "it ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    write_checkpoint(base, "llama")
    (base / "own.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(base, model_type="own", auto_map=classes)
    with pytest.raises(UsageError, match=r"model\.remote_code"):
        load_base(base)
    assert "code" in identify_base(base)
    assert not witness.exists()

    write_proxy(base, tmp_path / "proxy", "cpu", 0, remote_code=True)
    for folder in (base, tmp_path / "proxy"):
        assert type(load_base(folder, head=True, remote_code=True).model).__name__[:3] == "Own"
    assert witness.exists()
    whole, lazily = (load_base(base, remote_code=True, placement=x) for x in (None, Placement()))
    assert (type(lazily.model), lazily.identify()) == (type(whole.model), whole.identify())


def trained_adapter(folder, name):
    write_checkpoint(folder / "base", name)
    base = load_base(folder / "base")
    note = Note(base=base.identify(), root=base.root, labels={"a.b": ["x", "y"]})
    base = base.place("cpu", "fp32")
    model = add_lora(base, Heads.on(base.model, {"a.b": 2}), rank=2, alpha=4)
    for tensor in trainable(model).values():
        tensor.data.normal_(std=0.2)
    save_adapter(model, folder / "adapter", note)
    chosen = family_of(folder / "base").backends("torch", "cpu", "fp32")
    with family_of(folder / "base").bind(chosen, "cpu"), torch.no_grad():
        return model.hidden_at(TOKENS, torch.arange(9))


def load_as_declared(folder, dtype):
    declared = hf.AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(hf, declared).from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def hidden_states(model):
    with family_of(model).as_shipped(model):
        return model.base_model(input_ids=TOKENS, use_cache=False).last_hidden_state[0]


@pytest.mark.parametrize("name", ["wrapper", "qwen", "llama", "llama-bare", "gpt2"])
def test_the_adapter_loads_on_the_declared_class_in_plain_peft_and_in_harness(tmp_path, name):
    expected = trained_adapter(tmp_path, name)
    model = load_as_declared(tmp_path / "base", torch.float32)
    assert distance(hidden_states(model), expected) > 0.2

    peft = PeftModel.from_pretrained(model, tmp_path / "adapter")
    held = {key.replace(".default", "") for key in peft.state_dict() if "lora_" in key}
    assert held == set(load_file(tmp_path / "adapter/adapter_model.safetensors"))
    assert distance(hidden_states(model), expected) < 1e-5

    # Loaded so, its FP32 tensors are cast, and it is the same base all the same.
    model = load_as_declared(tmp_path / "base", torch.bfloat16)
    assert install_adapter(model, tmp_path / "adapter").details["base_recognised_by"] == "digest"
    assert distance(hidden_states(model), expected) < 0.05


def test_the_adapter_refuses_another_base_of_the_same_shape(tmp_path):
    trained_adapter(tmp_path, "wrapper")
    write_checkpoint(tmp_path / "other", "wrapper", seed=1)
    with pytest.raises(AdapterRefused, match="another base"):
        install_adapter(load_base(tmp_path / "other").model, tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "failing"),
    [("llama", set()), ("gpt2", set()), ("granite", set()), ("unscaled", {"completion"})],
)
def test_a_decoders_proxy_is_gated_and_logits_scaled_in_another_way_bar_it_from_generating(
    tmp_path, name, failing
):
    write_checkpoint(tmp_path / "base", name)
    proxy = tmp_path / "proxy"
    write_proxy(tmp_path / "base", proxy, "cpu", 0, remote_code=False)
    bench = Bench(Runtime(threads=1), read_shapes(proxy), tiny=proxy, family=family_of(proxy))
    jobs = plan("parity", bench, [MODEL], ["torch"])
    with torch_settings_kept():
        outcomes = {job: run_job(job) for job in jobs if job.variant.precision == "fp32"}
    assert {"gradient-parity", "packing", "completion"} <= {job.gate for job in outcomes}
    assert {job.gate: out.status for job, out in outcomes.items() if out.status != "pass"} == (
        dict.fromkeys(failing, "fail")
    )


def test_a_config_cannot_have_a_kernel_fetched_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_checkpoint(tmp_path, "llama")
    edit_config(tmp_path, attn_implementation="a/kernel")
    assert load_config(tmp_path, remote_code=False)._attn_implementation == "a/kernel"
    assert read_text_config(tmp_path, remote_code=False)._attn_implementation is None
