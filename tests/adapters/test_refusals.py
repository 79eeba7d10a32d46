"""An adapter that does not fit exactly is refused, by name, and the model is left as it was."""

import json
import re
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from harness import install_adapter
from harness.errors import AdapterRefused, UsageError
from harness.identity.weights import digest_tensors
from tests.adapters.zoo import PREFIX, adapt, base, chain, edit_config, edit_tensors, refusal

LAYER = f"{PREFIX}model.layers.0.self_attn."
A, B = f"{LAYER}q_proj.lora_A.weight", f"{LAYER}q_proj.lora_B.weight"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    adapt(base("llama"), folder, target_modules=["q_proj", "v_proj"])
    install_adapter(base("llama"), folder)  # the control: each test breaks one thing
    return folder


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "adapter")


def renamed(old, new):
    return lambda tensors: {key.replace(old, new, 1): t for key, t in tensors.items()}


def added(key, tensor):
    return lambda tensors: tensors | {key: tensor}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(B), f"missing\n    {B}"),
        (lambda tensors: tensors.clear(), "missing"),
        (lambda tensors: tensors[A][0].fill_(torch.nan), f"not finite.*\n    {A}"),
        (lambda tensors: tensors[B][0].fill_(torch.inf), "not finite"),
        (added(A, torch.ones(4, 32, dtype=torch.int8)), "torch.int8"),
        (added(A, torch.ones(4, 32, dtype=torch.float64)), "torch.float64"),
        (added(A, torch.ones(5, 32)), r"\[5, 32\], expected \[4, 32\]"),
        (added(A, torch.ones(0)), "ZeRO-3"),
        (renamed("base_model", "_orig_mod.base_model"), "(?s)8 of 8 tensors.*torch.compile"),
        (renamed("base_model", "module.base_model"), "DDP"),
        (renamed(PREFIX, PREFIX * 2), "applied twice"),
        (renamed(PREFIX, ""), "prefix is wrong"),
        (renamed("model.layers", "layers"), "class that was trained"),
        (renamed("lora_A.weight", "lora_A.default.weight"), "not among those"),
        (added(f"{LAYER}k_proj.lora_A.weight", torch.ones(4, 32)), "not among those"),
        (added(f"{LAYER}q_proj.lora_magnitude_vector", torch.ones(32)), "lora_magnitude_vector"),
        (added(f"{LAYER}k_proj.weight", torch.ones(16, 32)), "overwrite base weights"),
        (added(f"{LAYER}q_proj.base_layer.bias", torch.ones(32)), "overwrite base weights"),
        (added(f"{PREFIX}lm_head.weight", torch.ones(70, 32)), "resized vocabulary"),
        (added("stray", torch.ones(1)), "1 of 9 tensors match no module"),
    ],
)
def test_faulty_tensors(folder, change, words):
    edit_tensors(folder, change)
    assert re.search(words, refusal(base("llama"), folder))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"target_parameters": ["experts"]}, "target_parameters"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"enable_lora": [True, False]}, "enable_lora"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*rewrote the base"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"init_lora_weights": "future"}, "init_lora_weights: 'future'"),
        ({"from_the_future": 0}, "from_the_future"),
        ({"r": 8}, "wrong shape or rank"),
        ({"r": "4"}, "r: '4'"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"target_modules": "(q"}, "target_modules"),
        ({"target_modules": ["q_proj", "v_proj", "w_proj"]}, "match nothing.*\n    w_proj"),
        ({"target_modules": "nowhere"}, "match nothing"),
        ({"target_modules": ["q_proj", "v_proj", "mlp"]}, "not linear or embedding"),
        ({"layers_to_transform": [0, 1, 7]}, "layers_to_transform: 7"),
        ({"layers_to_transform": 0}, "not among those"),
        ({"modules_to_save": ["pooler"]}, "modules_to_save match nothing"),
        ({"modules_to_save": ["lm_head"]}, "missing\n.*lm_head.weight"),
        ({"bias": "all"}, "missing"),
        ({"lora_bias": True}, "lora_B.bias"),
    ],
)
def test_faulty_configs(folder, changes, words):
    edit_config(folder, **changes)
    assert re.search(words, refusal(base("llama"), folder))


def test_all_reasons_come_at_once_and_a_mended_adapter_then_installs(folder, sound):
    edit_config(folder, use_dora=True, target_modules=["q_proj", "v_proj", "w_proj"])
    edit_tensors(folder, lambda tensors: (tensors.pop(B), tensors[A].fill_(torch.nan)))

    message = refusal(model := base("llama"), folder)

    assert all(words in message for words in ("4 reasons", "DoRA", "w_proj", "finite", "missing"))
    assert install_adapter(model, sound).details["tensors"] == 8


def test_a_pickle_is_never_read_and_the_advice_converts_it(folder, monkeypatch):
    weights = folder / "adapter_model.safetensors"
    torch.save(load_file(weights), folder / "adapter_model.bin")
    weights.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was read"))
        message = refusal(base("llama"), folder)

    monkeypatch.chdir(folder)
    exec(re.search(r'python -c "(.*)"', message)[1], {})
    assert install_adapter(base("llama"), folder).details["tensors"] == 8


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_unreadable_files_are_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(UsageError, match=name):
        install_adapter(base("llama"), folder)
    (folder / name).unlink()
    with pytest.raises(UsageError, match=f"no {name}"):
        install_adapter(base("llama"), folder)


def test_a_tensor_file_that_would_go_unused(folder):
    save_file({"x": torch.ones(1)}, folder / "value_head.safetensors")
    assert "value_head.safetensors" in refusal(base("llama"), folder)


@pytest.mark.parametrize(
    ("dtype", "words"),
    [
        (torch.float32, "not BF16"),
        (torch.float16, "not BF16"),
        (torch.int8, "quantised"),
        (torch.float8_e4m3fn, "quantised"),
    ],
)
def test_an_adapted_matrix_must_be_bf16(folder, dtype, words):
    layer = (model := base("llama")).model.layers[1].self_attn.v_proj
    layer.weight = nn.Parameter(layer.weight.detach().to(dtype), requires_grad=False)
    assert re.search(f"{words}\n.*layers.1.self_attn.v_proj", refusal(model, folder))


def test_a_weight_that_is_quantised_at_each_call(tmp_path):
    class FakeQuantised(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, (self.weight * 8).round() / 8)

    adapt(model := chain(layer=FakeQuantised(8, 8)), tmp_path, target_modules=["layer"])
    assert "their own weight" in refusal(model, tmp_path)


def test_a_second_install(sound, tmp_path):
    install_adapter(model := base("llama"), sound)
    assert "already has an adapter" in refusal(model, sound)
    assert "already has an adapter" in refusal(model.model, sound)
    assert "already has an adapter" in refusal(adapt(base("llama"), tmp_path), sound)


def test_an_install_after_compilation(sound):
    (model := base("llama")).model.layers[0].compile(backend="eager")
    assert "compiled" in refusal(model, sound)
    with pytest.raises(AdapterRefused, match="compiled"):
        install_adapter(torch.compile(base("llama"), backend="eager"), sound)


def test_a_head_left_random(tmp_path):
    def load(name):
        kind = hf.AutoModelForSequenceClassification
        return kind.from_pretrained(tmp_path / name, dtype=torch.bfloat16, num_labels=3)

    base("bert").save_pretrained(tmp_path / "with-head")
    base("bert").bert.save_pretrained(tmp_path / "headless")
    adapt(base("bert"), tmp_path / "adapter")

    assert "randomly initialised\n    classifier" in refusal(load("headless"), tmp_path / "adapter")
    assert "randomly initialised" in refusal(base("bert"), tmp_path / "adapter")
    install_adapter(load("with-head"), tmp_path / "adapter")


def test_the_base_that_the_adapter_names(folder):
    edit_config(folder, base_model_name_or_path="lab/small")
    model = base("llama")
    for other in ("lab/small-instruct", "rival/small", "/models/large"):
        model.name_or_path = other
        assert f"names lab/small, and this is {other}" in refusal(model, folder)
    asserted = install_adapter(model, folder, base_name="lab/small")
    assert asserted.details["base_recognised_by"] == "assertion"

    (model := base("llama")).name_or_path = f"/c/models--lab--small/snapshots/{'a' * 40}"
    edit_config(folder, revision="b" * 40)
    assert "revision" in refusal(model, folder)
    edit_config(folder, revision="a" * 40)
    assert install_adapter(model, folder).details["base_recognised_by"] == "name"


def test_a_folder_of_the_same_name_with_other_weights(folder, tmp_path, isolated):
    model = base("llama")
    for place in ("trained", "copy"):
        model.save_pretrained(tmp_path / place / "small")
    model.model.norm.weight.data[0] += 1
    model.save_pretrained(tmp_path / "other" / "small")
    edit_config(folder, base_model_name_or_path=str(tmp_path / "trained" / "small"))
    other, copy = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / place / "small")
        for place in ("other", "copy")
    )

    assert "another base" in refusal(other, folder)
    assert install_adapter(copy, folder).details["base_recognised_by"] == "digest"


def test_a_noted_digest_and_noted_heads(folder):
    note = {"base": {"weights": digest_tensors(base("llama").state_dict())}}
    (folder / "harness.json").write_text(json.dumps(note | {"labels": {"mood": ["a", "b"]}}))
    heads = {"heads.mood.weight": torch.randn(2, 32), "heads.mood.bias": torch.randn(2)}
    assert "randomly initialised" in refusal(base("llama"), folder)
    save_file(heads | {"heads.old.bias": torch.ones(2)}, folder / "heads.safetensors")
    assert "heads.old.bias" in refusal(base("llama"), folder)
    save_file(heads, folder / "heads.safetensors")
    (other := base("llama")).model.norm.weight.data[0] += 1
    assert "another base" in refusal(other, folder)

    installed = install_adapter(base("llama"), folder)

    assert digest_tensors(installed.heads.stored_tensors()) == digest_tensors(heads)
