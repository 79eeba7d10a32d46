"""Loading a base a tensor at a time, against transformers and bitsandbytes."""

import re

import pytest
import torch
from safetensors.torch import load_file

from harness.errors import UsageError
from harness.kernels.lazy import dense, held_bytes
from harness.kernels.nf4 import bitsandbytes, is_nf4
from harness.models import on_disk
from harness.models.loading import load_base
from harness.models.placement import unquantized
from harness.models.quantization import SENSITIVE, require_declared
from tests.models.checkpoints import edit_config, store, write_checkpoint
from tests.models.in_nf4 import DEVICES, ours, save_quantized, theirs
from tests.models.published import PUBLISHED, write_published

STAY_AS_STORED = {
    "qwen3.5-35b-a3b": "in_proj_a in_proj_b shared_expert_gate",
    "qwen3-next-80b-a3b": "in_proj_ba shared_expert_gate",
    "kimi-linear-48b-a3b": "b_proj f_a_proj f_b_proj g_a_proj g_b_proj",
    "granite-4.0-h-tiny": "mamba.in_proj",
    "nemotron-3-nano-30b-a3b": "mixer.in_proj",
    "falcon-h1-3b": "mamba.in_proj",
    "olmo-hybrid-7b": "a_proj b_proj",
    "qwen4": "block_inject_weight in_proj_a in_proj_b index_qk_proj input_mix_weight_down "
    "input_mix_weight_up",
}


def round_trip(weight):
    functional = bitsandbytes().functional
    return functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))


@pytest.mark.parametrize("preset", PUBLISHED)
def test_each_published_layout_loads_as_it_does_whole(preset, tmp_path):
    write_published(tmp_path, preset)
    whole, quantized = load_base(tmp_path, head=True), ours(tmp_path)
    assert ours(tmp_path, skip_modules=None).identify() == whole.identify()

    assert " ".join(unquantized(quantized.backbone, SENSITIVE)) == STAY_AS_STORED.get(preset, "")
    expected = whole.model.state_dict()
    for name, found in quantized.model.state_dict().items():
        assert dense(found).equal(round_trip(expected[name]) if is_nf4(found) else expected[name])
        if re.search(r"\.experts\.|\.q_proj\.weight|embed|lm_head|gate\.weight|router|norm", name):
            assert is_nf4(found) == bool(re.search(r"\.experts\.|\.q_proj\.", name)), name


def test_no_read_is_larger_than_a_matrix_and_experts_are_never_whole(tmp_path, monkeypatch):
    tensors, sizes = write_published(tmp_path, "qwen3-next-80b-a3b"), []
    read = on_disk.OnDisk.read
    monkeypatch.setattr("harness.kernels.nf4._BLOCKS_AT_ONCE", 4)
    monkeypatch.setattr(on_disk.OnDisk, "read", lambda *x: sizes.append(x[2] - x[1]) or read(*x))
    stack = ours(tmp_path).backbone.layers[0].mlp.experts.gate_up_proj
    assert stack.numel() not in sizes
    assert sum(sizes) == sum(tensor.numel() for tensor in tensors.values() if tensor.ndim > 1)
    assert held_bytes(stack) < 0.27 * stack.nbytes


@pytest.mark.parametrize("device", DEVICES)
def test_the_digests_are_of_the_packed_tensors_and_the_same_on_any_device(device, tmp_path):
    tensors = write_checkpoint(tmp_path, "qwen")
    name = "model.layers.0.mlp.up_proj.weight"
    tensors[name][:4] = 0
    store(tmp_path, tensors, 1)
    base, whole = ours(tmp_path, device), load_base(tmp_path, head=True).identify()
    first = base.identify()
    assert first == ours(tmp_path).identify()
    assert [part for part in first if first[part] == whole.get(part)] == ["output"]
    source, seen = base.model.get_parameter(name).source, {first["nf4"]}
    for part in (source.packed, source.scales):
        part[-1] += 1
        seen.add(base.identify()["nf4"])
    assert len(seen) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_looks_tokens_up_in_the_hosts_memory_unless_the_table_is_tied(device, tmp_path):
    for name, is_tied in (("qwen", False), ("llama", True)):
        table = write_checkpoint(tmp_path / name, name)["model.embed_tokens.weight"]
        layer = ours(tmp_path / name, device).place(device, "fp32").model.get_input_embeddings()
        assert (
            layer(torch.tensor([263, 0, 7], device=device)).cpu().equal(table[[263, 0, 7]].float())
        )
        assert (held_bytes(layer.weight) == 0) == (device == "cuda" and not is_tied)


@pytest.mark.parametrize(
    "options",
    [{}, {"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_storage": torch.bfloat16}],
)
def test_a_checkpoint_that_was_saved_in_nf4(options, tmp_path):
    write_checkpoint(whole := tmp_path / "whole", "llama")
    model = save_quantized(whole, saved := tmp_path / "saved", skip_modules=["v_proj"], **options)
    base = ours(saved, skip_modules=None)
    for name, weight in model.named_parameters():
        state = getattr(weight, "quant_state", None)
        expected = bitsandbytes().functional.dequantize_4bit(weight, state) if state else weight
        found = base.model.get_parameter(name)
        assert (is_nf4(found), dense(found).equal(expected)) == (bool(state), True), name
    is_same = base.identify() == ours(whole, skip_modules=["v_proj"]).identify()
    assert is_same == ("bnb_4bit_use_double_quant" not in options)
    require_declared(saved, "nf4")
    with pytest.raises(UsageError, match=r"set model\.quantize: nf4"):
        require_declared(saved, None)
    with pytest.raises(UsageError, match="needed in BF16"):
        load_base(saved)


def test_experts_that_were_saved_in_nf4_one_by_one(tmp_path):
    tensors = write_published(tmp_path, "qwen3-30b-a3b")
    expected = ours(tmp_path).identify()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], state = bitsandbytes().functional.quantize_4bit(
            tensors[name], quant_type="nf4"
        )
        tensors |= {f"{name}.{key}": x.clone() for key, x in state.as_dict(packed=True).items()}
    store(tmp_path, tensors, 2)
    edit_config(tmp_path, quantization_config={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    assert ours(tmp_path, skip_modules=None).identify() == expected


@pytest.mark.parametrize(
    ("ending", "spoil", "words"),
    [
        ("absmax", None, "does not say how .* is quantised"),
        ("absmax", lambda x: x[1:], "each with a scale"),
        ("quant_map", lambda x: x.flip(0), "other codes than NF4's"),
        ("quant_state.bitsandbytes__nf4", lambda x: x[:-2], "does not say how"),
        ("quant_state.bitsandbytes__nf4", None, "lacks 1 of the base's tensors"),
    ],
)
def test_a_damaged_nf4_checkpoint_is_refused(ending, spoil, words, tmp_path):
    write_checkpoint(tmp_path / "whole", "llama")
    save_quantized(tmp_path / "whole", saved := tmp_path / "saved")
    tensors = {k: x.clone() for k, x in load_file(saved / "model.safetensors").items()}
    name = f"model.layers.1.mlp.up_proj.weight.{ending}"
    old = tensors.pop(name)
    store(saved, tensors | ({name: spoil(old).clone()} if spoil else {}), 1)
    with pytest.raises(UsageError, match=words):
        ours(saved, skip_modules=None)


def test_other_four_bits_and_transposed_layers_are_refused(tmp_path):
    write_checkpoint(tmp_path / "llama", "llama")
    theirs(tmp_path / "llama", bnb_4bit_quant_type="fp4").save_pretrained(tmp_path / "fp4")
    write_checkpoint(tmp_path / "gpt2", "gpt2")
    save_quantized(tmp_path / "gpt2", tmp_path / "gpt2-nf4")
    for name, words in {
        "fp4": "not in .* NF4",
        "gpt2": "no nn.Linear",
        "gpt2-nf4": "Conv1D",
    }.items():
        with pytest.raises(UsageError, match=words):
            ours(tmp_path / name)
