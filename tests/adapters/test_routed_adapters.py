"""Adapters on routed experts, against real PEFT."""

import re

import pytest
import torch

from harness import install_adapter
from harness.adapters import sharding
from harness.adapters.guard import ModelChanged
from harness.errors import HarnessError
from harness.identity.adapter import digest_adapter
from harness.identity.weights import digest_tensors
from tests.adapters.zoo import (
    PREFIX,
    adapt,
    base,
    deltanet_in_pytorch,
    distance,
    edit_config,
    edit_tensors,
    loaded_by_peft,
    refusal,
    run,
)

EXPERTS = "model.layers.1.mlp.experts"
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
BOTH = {"target_modules": ["q_proj"], "target_parameters": STACKS}
BARE = ["gate_proj", "up_proj", "down_proj"]
CASES = {
    "both": ("qwen3-moe", BOTH),
    "alone": ("qwen3-moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "converted": ("qwen3-moe", {"target_modules": ["v_proj", *BARE], "use_rslora": True}),
    "converted-beside-shared": ("qwen3-next", {"target_modules": BARE}),
    "patterns": (
        "qwen-moe",
        BOTH | {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {r"1\..*gate_up_proj": 5}},
    ),
    "wrapper": ("qwen-moe-wrapper", {"target_modules": BARE, "target_parameters": STACKS}),
    "relu2": ("nemotron", {"target_modules": [], "target_parameters": ["up_proj", "down_proj"]}),
}


@pytest.fixture(autouse=True)
def _in_pytorch(monkeypatch):
    for model_type in ("qwen3_5_moe", "qwen3_next"):
        deltanet_in_pytorch(monkeypatch, model_type)


@pytest.fixture
def folder(tmp_path):
    adapt(base("qwen3-moe"), tmp_path, **BOTH)
    return tmp_path


@torch.no_grad()
def last_experts(model, dtype=torch.bfloat16):
    """Routed by hand, for rounding can make a router choose another expert."""
    layer = [module for name, module in model.named_modules() if name.endswith(".experts")][-1]
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(20, 32, generator=generator).bfloat16()
    weights, chosen = torch.rand(20, 4, generator=generator).bfloat16().topk(2)
    return layer(x.to(dtype), chosen, weights.to(dtype))


@pytest.mark.parametrize("case", CASES)
def test_each_arithmetic_is_what_peft_computes(case, tmp_path):
    name, config = CASES[case]
    trained = adapt(base(name), tmp_path, **config)
    models = {arithmetic: base(name) for arithmetic in ("native", "peft", "merged")}
    before = digest_tensors(base(name).state_dict())

    installed = [install_adapter(m, tmp_path, arithmetic=key) for key, m in models.items()]

    exact, served = (
        last_experts(trained.float(), torch.float32),
        loaded_by_peft(base(name), tmp_path),
    )
    assert distance(last_experts(models["native"]), exact) < 0.01
    assert distance(last_experts(base(name)), exact) > 0.2
    assert torch.equal(run(models["peft"]), run(served))
    assert torch.equal(run(models["merged"]), run(served.merge_and_unload()))
    assert not torch.equal(run(models["merged"]), run(models["peft"]))
    assert {digest_tensors(model.state_dict()) for model in models.values()} == {before}
    assert {own.digest for own in installed} == {digest_adapter(tmp_path)}
    assert all("routed experts" in own.arithmetic for own in installed)


def test_bare_names_are_read_as_peft_reads_them(tmp_path):
    adapt(base("qwen3-moe"), tmp_path, target_modules=BARE)
    unconverted = {"target_parameters": None, "rank_pattern": {}, "alpha_pattern": {}}
    edit_config(tmp_path, target_modules=BARE, **unconverted)

    install_adapter(model := base("qwen3-moe"), tmp_path, arithmetic="peft")

    assert torch.equal(run(model), run(loaded_by_peft(base("qwen3-moe"), tmp_path)))
    assert not torch.equal(run(model), run(base("qwen3-moe")))


def test_bare_names_with_the_shared_experts_tensors_alone_are_refused(tmp_path):
    adapt(base("qwen-moe"), tmp_path, target_modules=BARE)
    assert len(install_adapter(base("qwen-moe"), tmp_path).layers) == 6
    assert re.search(r"missing\n.*mlp\.experts\.lora_A", refusal(base("qwen3-next"), tmp_path))


def test_an_adapter_from_the_wrapper_goes_on_the_text_model(tmp_path):
    adapt(wrapper := base("qwen-moe-wrapper"), tmp_path, **BOTH)
    text = base("qwen-moe")
    text.model.load_state_dict(wrapper.model.language_model.state_dict())
    plain = run(text.model)

    for model in (wrapper, text):
        install_adapter(model, tmp_path)

    assert torch.equal(run(text.model), run(wrapper.model.language_model))
    assert not torch.equal(run(text.model), plain)


@pytest.mark.parametrize("arithmetic", ["native", "peft", "merged"])
def test_stacks_are_counted_and_switched_off_as_other_layers_are(folder, arithmetic):
    installed = install_adapter(model := base("qwen3-moe"), folder, arithmetic=arithmetic)
    assert installed.details["adapted_layers"] == len(installed.layers) == 6
    assert installed.nbytes == 2 * 4 * 4 * (64 + 4 * (64 + 48))
    adapted = last_experts(model)
    assert installed.layers[f"{EXPERTS}.down_proj"].calls == 1

    with installed.without_delta():
        assert distance(last_experts(model), last_experts(base("qwen3-moe"))) < 0.01
        assert distance(last_experts(model), adapted) > 0.2
    assert torch.equal(last_experts(model), adapted)


def identify(installed):
    return installed.identities({"all": []}, base={}, config={}, runtime={}, sources={})


@pytest.mark.parametrize("changed", ["factor", "weight"])
def test_the_guard_sees_a_stack_change(folder, changed):
    installed = install_adapter(model := base("qwen3-moe"), folder)
    run(model)
    identify(installed)
    stack = installed.layers[f"{EXPERTS}.gate_up_proj"]
    (stack.b if changed == "factor" else stack.base.weight).data[3, 0, 0] += 1
    with pytest.raises(ModelChanged, match=rf"{EXPERTS}.*gate_up_proj"):
        identify(installed)


def test_a_stack_that_never_ran_gets_no_identity(folder):
    installed = install_adapter(model := base("qwen3-moe"), folder)
    model.model.layers[1].mlp.forward = lambda hidden: hidden
    run(model)
    with pytest.raises(HarnessError, match=f"2 adapted layers never ran, {EXPERTS}"):
        identify(installed)


def test_experts_are_never_split(folder, monkeypatch):
    monkeypatch.setattr(sharding, "_world", lambda: (0, 2))
    assert not any("experts" in name for name in sharding.default_layout(base("qwen3-moe")))
    assert "Experts has no row split" in refusal(base("qwen3-moe"), folder, shard={EXPERTS: "row"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target_parameters": [*STACKS, "gate.weight"]}, r"no stack.*\n.*gate\.weight.*Router"),
        ({"target_parameters": [*STACKS, "experts.w1"]}, "match nothing.*\n    experts.w1"),
        ({"target_parameters": STACKS[:1]}, "not among those.*\n.*base_layer.lora_A"),
        ({"target_parameters": None}, "not among those"),
        ({"target_parameters": "experts.down_proj"}, "make no sense"),
        ({"target_modules": ["q_proj", "gate_proj"]}, "without also targeting up_proj"),
        ({"target_modules": "nowhere"}, "match nothing"),
        ({"rank_pattern": {"down_proj": 2}}, "wrong shape or rank"),
        ({"modules_to_save": ["experts"]}, "in modules_to_save too"),
    ],
)
def test_faulty_configs(folder, changes, words):
    edit_config(folder, **changes)
    assert re.search(words, refusal(base("qwen3-moe"), folder))


def test_factors_for_each_expert_are_refused_with_their_cause(folder):
    key = f"{PREFIX}{EXPERTS}.0.down_proj.lora_A.weight"
    edit_tensors(folder, lambda tensors: tensors | {key: torch.ones(4, 16)})
    assert "Load it with PEFT, which converts it" in refusal(base("qwen3-moe"), folder)


def test_experts_of_another_kind_or_type_are_refused(folder, tmp_path_factory):
    assert "not BF16\n    model.layers.0.self_attn" in refusal(base("qwen3-moe").float(), folder)
    model = base("qwen3-moe")
    model.get_submodule(EXPERTS).float()
    assert f"not BF16\n    {EXPERTS}.down_proj" in refusal(model, folder)
    adapt(base("gpt-oss"), other := tmp_path_factory.mktemp("other"), **BOTH)
    assert "GptOssExperts are of another kind" in refusal(base("gpt-oss"), other)
