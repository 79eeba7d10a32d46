"""Each family on a checkpoint in its published layout, against transformers and PEFT."""

import re

import pytest
import torch
import transformers as hf
from peft import PeftModel
from safetensors.torch import load_file

from harness import install_adapter
from harness.data.batches import collate
from harness.data.rows import COMPLETION, Row
from harness.errors import UsageError
from harness.identity.adapter import Note
from harness.identity.weights import digest_tensors
from harness.models.families import PRESETS, family_of
from harness.models.families.interface import preset_config
from harness.models.heads import ModelWithHead, NextToken
from harness.models.loading import load_base, longest_row, read_text_config
from harness.training.lora import add_lora, save_adapter, trainable
from tests.adapters.zoo import distance
from tests.models.checkpoints import store
from tests.models.published import PUBLISHED, write_config, write_published

# Longer than every window, and than a chunk.
TOKENS = torch.randint(3, 260, (1, 70), generator=torch.Generator().manual_seed(0))
IN_TOWER = re.compile(r"visual|vision_tower|multi_modal_projector")


@pytest.fixture(scope="module", params=PUBLISHED)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return request.param, folder, write_published(folder, request.param)


@torch.no_grad()
def our_logits(model):
    """Of the second of three packed rows."""
    rows = [Row(tokens, {}) for tokens in ([5, 6, 7], TOKENS[0].tolist(), [8])]
    batch, family = collate(rows, "cpu", packed=True), family_of(model.backbone)
    with family.bind(family.backends("torch", "cpu", "fp32"), "cpu") as usage:
        logits = model(batch.tokens, torch.arange(3, 73), batch.packing)[COMPLETION]
    usage.require_ran(backward=False)
    return logits


def load_as_declared(folder, preset, dtype=torch.float32):
    declared = getattr(hf, PUBLISHED[preset].architecture)
    return declared.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


@torch.no_grad()
def their_logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits[0].float()


def test_every_preset_but_dense_qwen_has_its_published_facts_here():
    assert PRESETS.keys() - PUBLISHED.keys() == {"qwen3.5-9b", "qwen3.5-0.8b"}


@pytest.mark.parametrize("preset", PUBLISHED)
def test_a_preset_has_the_family_and_the_shapes_of_the_published_config(tmp_path, preset):
    write_config(tmp_path, preset, small=False)
    family, published = family_of(tmp_path), read_text_config(tmp_path, remote_code=False)
    assert family == family_of(PRESETS[preset])
    assert family.shapes(published, "cuda") == family.shapes(preset_config(PRESETS[preset]), "cuda")
    assert longest_row(published) > 4096


def test_the_checkpoint_has_the_published_names(saved):
    preset, _, tensors = saved
    patterns = {re.sub(r"\.\d+\.", ".N.", name).removesuffix(".weight") for name in tensors}
    assert {name for name in patterns if not IN_TOWER.search(name)} == PUBLISHED[preset].names()


def test_it_gives_transformers_logits_with_its_fp32_tensors_kept(saved):
    preset, folder, tensors = saved
    base = load_base(folder, head=True)
    held = {digest_tensors({"": tensor}) for tensor in base.model.state_dict().values()}
    wide = [tensor for tensor in tensors.values() if tensor.dtype == torch.float32]
    assert bool(wide) == bool(PUBLISHED[preset].fp32)
    assert all(digest_tensors({"": tensor}) in held for tensor in wide)
    assert all(IN_TOWER.search(part) for part in base.left_out)

    model = ModelWithHead(base.place("cpu", "fp32").backbone, NextToken.on(base.model))
    assert distance(our_logits(model), their_logits(load_as_declared(folder, preset))) < 1e-4


def test_its_adapter_gives_the_same_logits_in_peft_and_installs(saved, tmp_path):
    preset, folder, _ = saved
    base = load_base(folder, head=True)
    note = Note(base=base.identify(), root=base.root)
    model = add_lora(base.place("cpu", "fp32"), NextToken.on(base.model), rank=2, alpha=4)
    for tensor in trainable(model).values():
        tensor.data.normal_(std=0.1)
    save_adapter(model, tmp_path, note)
    expected, theirs = our_logits(model), load_as_declared(folder, preset)
    assert distance(their_logits(theirs), expected) > 0.01

    peft = PeftModel.from_pretrained(theirs, tmp_path)
    held = {key.replace(".default", "") for key in peft.state_dict() if "lora_" in key}
    assert held == set(load_file(tmp_path / "adapter_model.safetensors"))
    assert distance(their_logits(theirs), expected) < 1e-4

    ours = (load_base(folder, head=True, generic=generic).model for generic in (False, True))
    for fresh in (*ours, load_as_declared(folder, preset, "auto")):
        installed = install_adapter(fresh, tmp_path)
        assert installed.details["base_recognised_by"] == "digest"
        assert 2 * len(installed.layers) == len(held)


@pytest.mark.parametrize(
    ("preset", "changes", "lacking"),
    [
        ("granite-4.0-h-tiny", {"num_local_experts": 0}, "experts"),
        ("granite-4.0-h-tiny", {"layer_types": ["attention"] * 2}, "ssd"),
        ("granite-4.0-h-tiny", {"mamba_expand": 5, "mamba_d_head": 40}, "kda"),
        ("nemotron-3-nano-30b-a3b", {"hybrid_override_pattern": "M-*"}, "routing"),
        ("falcon-h1-3b", {"mamba_rms_norm": False}, "gated_norm"),
        ("gemma-2-2b", {"attn_logit_softcapping": None}, "capped_attention"),
        ("falcon-h1-3b", {"mamba_norm_before_gate": True, "mamba_n_groups": 2}, "experts"),
        ("kimi-linear-48b-a3b", {"num_expert_group": 3, "topk_group": 2, "q_lora_rank": 8}, "ssd"),
        ("nemotron-3-nano-30b-a3b", {"moe_latent_size": 16}, "kda"),
        ("lfm2-1.2b", {"conv_bias": True}, "conv"),
    ],
)
def test_other_members_of_a_family_and_their_proxies_run_just_the_kernels_they_have(
    tmp_path, preset, changes, lacking
):
    folder, proxy = tmp_path / "base", tmp_path / "proxy"
    write_published(folder, preset, **changes)
    family = family_of(folder)
    config = read_text_config(folder, remote_code=False)
    family.write_proxy(folder, config, proxy, "cpu", 0, remote_code=False)
    assert lacking not in family.backends("torch", "cpu", "fp32")
    assert family_of(proxy) == family
    for place in (folder, proxy):
        base = load_base(place, head=True).place("cpu", "fp32")
        found = our_logits(ModelWithHead(base.backbone, NextToken.on(base.model)))
        assert distance(found, their_logits(load_as_declared(place, preset))) < 1e-4


def test_an_fp32_tensor_that_loading_would_round_is_refused(tmp_path):
    tensors = write_published(tmp_path, "kimi-linear-48b-a3b")
    store(tmp_path, {k: x.float() if "q_conv1d" in k else x for k, x in tensors.items()}, shards=1)
    with pytest.raises(UsageError, match=r"q_conv1d\.weight as F32.*round_to_bf16"):
        load_base(tmp_path)
    assert load_base(tmp_path, round_to_bf16=True).left_out == {"lm_head": 1}


def test_a_ported_family_runs_transformers_code_even_where_its_own_may_run(tmp_path):
    """Kimi's tokenizer needs `remote_code`, and no kernel is bound in the model code beside it."""
    write_published(tmp_path, "kimi-linear-48b-a3b")
    (tmp_path / "modeling_kimi.py").write_text("raise SystemExit('it ran')")
    assert type(load_base(tmp_path, head=True, remote_code=True).model) is hf.KimiLinearForCausalLM
