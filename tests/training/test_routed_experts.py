"""Training LoRA on a mixture of experts, against real PEFT."""

import json
import warnings

import peft
import pytest
import torch
from attrs import evolve

from harness import install_adapter
from harness.config import TINY_VOCABULARY, Runtime
from harness.config.structuring import structure
from harness.errors import UsageError
from harness.gates.engine.gate import Bench, Variant
from harness.gates.model import formulas, rows
from harness.identity.adapter import Note
from harness.models.families import family_of
from harness.models.heads import Heads
from harness.models.loading import Base
from harness.project.used_params import _gates
from harness.training import experts
from harness.training.config import GatedTraining, Train
from harness.training.lora import adapted_layers, add_lora, load_adapter, save_adapter, trainable
from harness.training.targets import adapted_names
from tests.adapters import zoo
from tests.adapters.zoo import distance, loaded_by_peft, run

CLASSES = {"label": 2}
EVERYTHING = ["all-linear", "experts"]
CONVERTS_EVERY_NAME = peft.__version__.startswith("0.21.")


@pytest.fixture(autouse=True)
def _in_pytorch(monkeypatch):
    for model_type in ("qwen3_5_moe", "qwen3_next"):
        zoo.deltanet_in_pytorch(monkeypatch, model_type)


def frozen(name):
    return Base(zoo.base(name).float().requires_grad_(False), "model.", {})


def adapted(base, targets, **options):
    torch.manual_seed(0)
    heads = Heads.on(base.model, CLASSES)
    model = add_lora(base, heads, rank=3, alpha=5, targets=targets, **options)
    for name, tensor in trainable(model).items():
        if "lora_B" in name:
            tensor.data.normal_(std=0.2)
    return model


def saved(model, folder, root="model."):
    save_adapter(model, folder, Note(root=root, labels={"label": ["no", "yes"]}))
    return json.loads((folder / "adapter_config.json").read_text())


def gradients(model):
    factors = [t.requires_grad_() for name, t in model.named_parameters() if "lora_" in name]
    loss = model(input_ids=zoo.TOKENS, use_cache=False)[0].square().mean()
    found = torch.autograd.grad(loss, factors)
    return torch.cat([gradient.flatten() for gradient in found])


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3-moe", EVERYTHING),
        ("qwen3-moe", ["experts.down_proj"]),
        ("qwen-moe", EVERYTHING),
        ("nemotron", EVERYTHING),
        ("nemotron", ["experts.up_proj", "up_proj"]),
    ],
)
def test_plain_peft_loads_it_with_the_same_logits_and_gradients(name, targets, tmp_path):
    base = frozen(name)
    wanted = adapted_names(base, targets)
    saved(adapted(base, targets, rslora=True), tmp_path)

    served = loaded_by_peft(frozen(name).model, tmp_path)
    load_adapter(loaded := frozen(name), tmp_path, CLASSES)
    installed = install_adapter(zoo.base(name), tmp_path)

    assert distance(run(served), run(base.model)) < 1e-5
    assert distance(run(frozen(name).model), run(base.model)) > 1e-2
    assert distance(gradients(base.model), gradients(served)) < 1e-4
    assert torch.equal(run(loaded.model), run(base.model))
    assert installed.layers.keys() == {f"model.{path}" for path in wanted}


@torch.no_grad()
def test_the_factors_are_views_in_pefts_layout_and_are_never_merged(monkeypatch):
    adapted(base := frozen("qwen3-moe"), ["experts"])
    layer = experts.routed_layers(base.backbone)["layers.0.mlp.experts"]

    for name, stack in experts.stacks_of(layer).items():
        wrapper, factors = experts.wrappers_of(layer)[name], stack.factors
        expected, b = wrapper.get_delta_weight("default"), wrapper.lora_B.default.weight
        assert distance(factors.b @ factors.a * factors.scale, expected) < 1e-6
        assert factors.b.data_ptr() == b.data_ptr()
        by_expert = b.unflatten(1, (4, 3)).transpose(0, 1)
        assert distance(by_expert @ factors.a * factors.scale, expected) > 0.5

    monkeypatch.delattr(type(layer), "_activate_lora")
    run(base.model)
    del layer.forward
    with pytest.raises(AttributeError, match="_activate_lora"):
        run(base.model)


def test_under_the_wrapper_it_loads_on_that_class_and_on_no_other(tmp_path):
    wrapper, base = zoo.base("qwen-moe-wrapper").float(), frozen("qwen-moe")
    base.backbone.load_state_dict(wrapper.model.language_model.state_dict())
    config = saved(adapted(base, EVERYTHING), tmp_path, "model.language_model.")

    served = loaded_by_peft(wrapper, tmp_path).get_base_model().model.language_model

    assert distance(run(served), run(base.backbone)) < 1e-5
    assert distance(run(wrapper.model.language_model), run(base.backbone)) > 1e-2
    assert config["target_parameters"] == sorted(config["target_parameters"])
    layers = install_adapter(zoo.base("qwen-moe"), tmp_path).layers
    assert len(layers) == len(adapted_layers(base.backbone))
    with pytest.raises(ValueError, match="not found"):
        loaded_by_peft(frozen("qwen-moe").model, tmp_path)


@pytest.mark.parametrize("root", ["model.", ""])
@pytest.mark.parametrize("targets", [None, ["down_proj"]])
def test_routed_experts_are_left_alone_unless_they_are_named(targets, root, tmp_path):
    base = frozen("qwen3-next")
    if CONVERTS_EVERY_NAME:
        with pytest.raises(UsageError, match=r"PEFT before 0\.22"):
            adapted(base, targets)
        return
    saved(adapted(base, targets), tmp_path, root)
    declared = frozen("qwen3-next").model if root else frozen("qwen3-next").backbone

    with warnings.catch_warnings(action="error"):
        peft.PeftModel.from_pretrained(declared, tmp_path)

    assert "layers.0.mlp.shared_expert.down_proj" in adapted_layers(base.backbone)
    assert not experts.routed_layers(base.backbone) | experts.routed_layers(declared)
    assert torch.equal(run(declared.base_model), run(base.backbone))


def test_a_name_that_peft_would_convert_is_refused(monkeypatch):
    base = frozen("qwen3-next")
    monkeypatch.setattr(type(base.family), "lora_targets", lambda *_: ["down_proj"])
    with pytest.raises(UsageError, match=r"did not adapt just the targets.*experts\.down_proj"):
        adapted(base, None)


def test_dropout_is_for_the_linear_layers_alone(tmp_path):
    model = adapted(base := frozen("qwen3-moe"), ["q_proj", "experts"], dropout=0.5)
    assert not torch.equal(run(base.model), run(base.model))
    assert saved(model, tmp_path)["lora_dropout"] == 0
    adapted(base := frozen("qwen3-moe"), ["experts"], dropout=0.5)
    assert torch.equal(run(base.model), run(base.model))


@pytest.mark.parametrize("name", ["gate_up_proj", "experts.up_proj", "gate", "gate.weight"])
def test_an_unknown_target_is_answered_with_the_routed_names_too(name):
    with pytest.raises(UsageError, match=r"q_proj.*\[experts\.down_proj, experts\.gate_up_proj\]"):
        adapted(frozen("qwen3-moe"), [name])


def test_experts_that_are_absent_or_of_another_kind_are_refused():
    with pytest.raises(UsageError, match=r"'experts' matches no layer.*v_proj\]$"):
        adapted(frozen("llama"), EVERYTHING)
    with pytest.raises(UsageError, match="GptOssExperts are of another kind"):
        adapted(frozen("gpt-oss"), ["experts"])


def test_all_linear_may_stand_beside_routed_experts_alone():
    train = {"targets": EVERYTHING[::-1]}
    assert list(structure(train, Train).gated.targets) == _gates({}, train)["train.targets"]
    with pytest.raises(UsageError, match="only routed experts can stand beside all-linear"):
        structure({"targets": [*EVERYTHING, "q_proj"]}, Train)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    tiny, model = tmp_path_factory.mktemp("tiny"), zoo.base("qwen3-moe")
    model.resize_token_embeddings(TINY_VOCABULARY, mean_resizing=False)
    model.save_pretrained(tiny)
    training = GatedTraining(("experts", "q_proj"))
    return Bench(Runtime(device="cpu"), tiny=tiny, family=family_of(tiny), training=training)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_gates_pass_routed_experts(bench, precision):
    variant = Variant(bench, "torch", precision)
    assert formulas.lora_layers(variant).required().tensors == 6
    rows.save_and_load(variant).required()


def test_the_gate_sees_factors_given_to_the_wrong_expert(bench, monkeypatch):
    def shifted(layer, healthy=experts.stacks_of):
        return {
            name: evolve(stack, factors=evolve(stack.factors, b=stack.factors.b.roll(1, 0)))
            for name, stack in healthy(layer).items()
        }

    monkeypatch.setattr(experts, "stacks_of", shifted)
    failures = formulas.lora_layers(Variant(bench, "torch", "fp32")).failures
    assert [".experts." in figure.tensor for figure in failures] == [True] * 4


def test_the_gate_sees_an_adapted_layer_that_is_never_called(bench, monkeypatch):
    def skipped(layer, *inputs):
        return layer.get_base_layer()(*inputs)

    monkeypatch.setattr(peft.tuners.lora.ParamWrapper, "__call__", skipped)
    failures = formulas.lora_layers(Variant(bench, "torch", "fp32")).failures
    assert ["never called" in figure.detail for figure in failures] == [True] * 4
