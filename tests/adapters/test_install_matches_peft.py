"""Every config that changes a plain delta gives what real PEFT gives."""

import json
import warnings

import pytest
import torch

from harness import install_adapter
from harness.identity.adapter import digest_adapter
from harness.identity.weights import digest_tensors
from harness.kernels.packages import qwen_module, transformers_torch_path
from tests.adapters.zoo import adapt, base, distance, edit_config, edit_tensors, loaded_by_peft, run

QV = {"target_modules": ["q_proj", "v_proj"]}
CASES = {
    "qwen": ("qwen", {"target_modules": "all-linear"}),
    "llama": ("llama", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "bert": ("bert", {"target_modules": ["query", "value", "dense"], "task_type": "SEQ_CLS"}),
    "rslora": ("llama", QV | {"use_rslora": True}),
    "patterns": (
        "llama",
        QV
        | {"rank_pattern": {"layers.0.self_attn.v_proj": 2, "v_proj": 6}}
        | {"alpha_pattern": {"1.self_attn.*_proj": 20, "v_proj": 3}},
    ),
    "layer-zero": ("llama", QV | {"layers_to_transform": 0}),
    "layer-list": ("llama", QV | {"layers_to_transform": [1], "layers_pattern": "layers"}),
    "regex": ("llama", {"target_modules": r".*\.(v|up)_proj", "exclude_modules": r".*0\.mlp.*"}),
    "all-biases": ("bert", {"target_modules": ["value"], "bias": "all", "task_type": "SEQ_CLS"}),
    "own-biases": ("gpt2", {"target_modules": ["c_attn"], "bias": "lora_only"}),
    "lora-bias": ("llama", QV | {"lora_bias": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled-embedding": ("gemma", {"target_modules": ["embed_tokens"]}),
    "whole": ("llama", QV | {"modules_to_save": ["embed_tokens", "input_layernorm", "lm_head"]}),
    "whole-tied": ("llama-tied", QV | {"modules_to_save": ["embed_tokens"]}),
    "kept-tied": (
        "llama-tied",
        QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "delta-kept-tied": (
        "llama-tied",
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "whole-block": ("qwen", QV | {"modules_to_save": ["norm", "mlp"]}),
    "whole-deltanet": ("qwen", QV | {"modules_to_save": ["linear_attn"]}),
    "decoder-head": ("llama-classifier", QV | {"task_type": "SEQ_CLS"}),
}


@pytest.fixture(autouse=True)
def _qwen_in_pytorch(monkeypatch):
    """An older transformers calls fla wherever it is installed, even on a CPU."""
    name = "torch_chunk_gated_delta_rule"
    monkeypatch.setattr(qwen_module(), name, transformers_torch_path(name))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_native_is_peft_in_float64_and_peft_mode_has_pefts_bits(case, tmp_path):
    name, config = CASES[case]
    exact = run(adapt(base(name), tmp_path, **config).double())
    model, as_peft = base(name), base(name)
    before = digest_tensors(model.state_dict())

    installed = install_adapter(model, tmp_path)
    install_adapter(as_peft, tmp_path, arithmetic="peft")

    assert distance(run(model), exact) < min(0.02, distance(run(base(name)), exact) / 4)
    assert torch.equal(run(as_peft), run(loaded_by_peft(base(name), tmp_path)))
    assert digest_tensors(model.state_dict()) == before == installed.base_weights
    assert installed.digest == digest_adapter(tmp_path)


@pytest.mark.parametrize("case", ["llama", "gpt2", "bert", "lora-bias", "embeddings"])
def test_merged_mode_has_the_bits_of_pefts_merge(case, tmp_path):
    name, config = CASES[case]
    adapt(model := base(name), tmp_path, **config)
    merged = loaded_by_peft(model, tmp_path).merge_and_unload()
    before = digest_tensors(model.state_dict())

    install_adapter(model, tmp_path, arithmetic="merged")

    assert torch.equal(run(model), run(merged))
    assert digest_tensors(model.state_dict()) == before


def test_trained_whole_tensors_keep_every_fp32_bit(tmp_path):
    trained = adapt(model := base("llama"), tmp_path, **CASES["whole"][1]).base_model.model
    install_adapter(model, tmp_path)

    for name in ("model.embed_tokens", "model.layers.1.input_layernorm", "lm_head"):
        expected = trained.get_submodule(name).modules_to_save["default"].weight
        assert not torch.equal(expected, expected.bfloat16().float())
        assert torch.equal(model.get_submodule(name).weight, expected)
    assert run(model).dtype == torch.float32
    assert run(model.model).dtype == torch.bfloat16


def test_tensors_that_take_no_delta_keep_their_type(tmp_path):
    model = base("qwen")
    layer = model.model.layers[0].linear_attn
    layer.A_log.data, layer.norm.weight.data = layer.A_log.float(), layer.norm.weight.float()
    adapt(model, tmp_path, target_modules="all-linear")
    install_adapter(model, tmp_path)

    assert layer.A_log.dtype == layer.norm.weight.dtype == torch.float32
    assert run(model).isfinite().all()


def test_the_config_of_an_old_peft_is_read(tmp_path):
    adapt(model := base("bert"), tmp_path, task_type="SEQ_CLS")
    install_adapter(model, tmp_path)
    old = {"peft_type": "LORA", "task_type": "SEQ_CLS", "r": 4, "lora_alpha": 8, "bias": "none"}
    old |= {"enable_lora": None, "merge_weights": True, "target_modules": None}
    (tmp_path / "adapter_config.json").write_text(json.dumps(old))

    install_adapter(other := base("bert"), tmp_path)

    assert torch.equal(run(other), run(model))


def test_all_linear_may_be_left_unresolved(tmp_path):
    adapt(base("llama"), tmp_path, target_modules="all-linear")
    edit_config(tmp_path, target_modules="all-linear", init_lora_weights="mica")
    assert install_adapter(base("llama"), tmp_path).details["adapted_layers"] == 14


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_factors_are_widened_exactly(dtype, tmp_path):
    trained = adapt(base("llama"), tmp_path, **QV).base_model.model
    edit_tensors(tmp_path, lambda tensors: {key: t.to(dtype) for key, t in tensors.items()})
    name = "model.layers.0.self_attn.q_proj"

    a = install_adapter(base("llama"), tmp_path).layers[name].a

    assert a.dtype == torch.float32
    assert torch.equal(a, trained.get_submodule(name).lora_A["default"].weight.to(dtype).float())


ROOTS = {"qwen": "model.", "qwen-wrapper": "model.language_model.", "qwen-bare": ""}


def qwen_on_shared_weights(name):
    model = base(name)
    text = model.get_submodule(ROOTS[name].rstrip("."))
    text.load_state_dict(base("qwen-bare").state_dict())
    return model, text


@pytest.mark.parametrize("scored", ROOTS)
@pytest.mark.parametrize("trained", ROOTS)
def test_qwen_key_layouts_map_onto_each_other(trained, scored, tmp_path):
    model, text = qwen_on_shared_weights(trained)
    # A pattern is written for the layout that was trained.
    adapt(model, tmp_path, target_modules=ROOTS[trained] + r"layers\..*(q_proj|in_proj_z|up_proj)")
    install_adapter(model, tmp_path)
    other, other_text = qwen_on_shared_weights(scored)

    mapping = install_adapter(other, tmp_path).details["key_mapping"]

    assert torch.equal(run(other_text), run(text))
    assert not torch.equal(run(other_text), run(base("qwen-bare")))
    roots = ("", "") if trained == scored else (ROOTS[trained], ROOTS[scored])
    assert (mapping["in_file"], mapping["in_model"]) == roots


def test_without_its_delta_the_model_is_the_base_again(tmp_path):
    adapt(model := base("llama"), tmp_path, **CASES["lora-bias"][1])
    installed = install_adapter(model, tmp_path)
    adapted = run(model)
    with installed.without_delta():
        assert distance(run(model), run(base("llama"))) < 0.01 < distance(run(model), adapted)
    assert torch.equal(run(model), adapted)


def test_a_delta_of_zero_is_warned_of(tmp_path):
    adapt(base("llama"), tmp_path, **QV)
    with warnings.catch_warnings(action="error"):
        install_adapter(base("llama"), tmp_path)
    edit_tensors(tmp_path, lambda ts: {k: t * ("lora_B" not in k) for k, t in ts.items()})
    with pytest.warns(UserWarning, match="all zero"):
        install_adapter(base("llama"), tmp_path)
