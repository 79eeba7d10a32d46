"""Whatever changes an installed tensor, what was derived from it goes, and so does the identity."""

import pytest
import torch
from torch import nn

from examples.drafter import score
from examples.drafter.train import train
from harness import install_adapter
from harness.adapters.guard import ModelChanged
from harness.errors import HarnessError, UsageError
from tests.adapters.zoo import TOKENS, adapt, base, chain, run

CONTEXT = {"base": {}, "config": {}, "runtime": {}, "sources": {}}
ROLES = {"backbone": [], "head": ["lm_head"]}
LAYER = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapt(base("llama"), folder, target_modules=["q_proj"], modules_to_save=["lm_head"])
    return folder


def parameter(like):
    return nn.Parameter(like.detach() + 1)


CHEAPLY_SEEN = {
    "factor in place": lambda _, layer: layer.b.mul_(2),
    "factor replaced": lambda _, layer: setattr(layer, "a", layer.a + 1),
    "scale": lambda _, layer: setattr(layer, "scale", 0.5),
    "base in place": lambda _, layer: layer.base.weight.add_(1),
    "base replaced": lambda _, layer: setattr(layer.base, "weight", parameter(layer.base.weight)),
    "base data swapped": lambda _, layer: setattr(layer.base.bias, "data", layer.base.bias + 1),
    "unadapted base": lambda model, _: model.model.norm.weight.zero_(),
    "whole in place": lambda model, _: model.lm_head.weight.add_(1),
    "whole replaced": lambda m, _: setattr(m.lm_head, "weight", parameter(m.lm_head.weight)),
    "module replaced": lambda model, _: setattr(model.model, "norm", nn.Identity()),
    "delta unhooked": lambda _, layer: delattr(layer.base, "forward"),
    "cast": lambda model, _: model.float(),
    "state loaded": lambda model, _: model.load_state_dict(model.state_dict()),
}
SEEN_BY_DIGEST = {
    "through data": lambda _, layer: layer.b.data.mul_(2),
    "through numpy": lambda model, _: model.lm_head.weight.numpy().fill(1),
    "base through data": lambda model, _: model.model.norm.weight.data.zero_(),
}


@pytest.mark.parametrize("change", [*CHEAPLY_SEEN, *SEEN_BY_DIGEST])
def test_a_change_drops_what_was_derived_and_the_identity(folder, change):
    installed, rows = install_adapter(model := base("llama"), folder), {}
    installed.guard.on_change(rows.clear)
    rows["cached"] = run(model)
    installed.identities(ROLES, **CONTEXT)
    assert rows

    (CHEAPLY_SEEN | SEEN_BY_DIGEST)[change](model, installed.layers[LAYER])
    run(model)

    assert bool(rows) == (change in SEEN_BY_DIGEST)
    for _ in range(2):
        with pytest.raises(ModelChanged, match="no score is issued"):
            installed.identities(ROLES, **CONTEXT)
    assert not rows


def test_a_kv_cache_does_not_outlive_its_weights(folder):
    installed = install_adapter(model := base("llama"), folder)
    cache = model(TOKENS, use_cache=True).past_key_values
    model(TOKENS[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == 10
    with pytest.raises(ModelChanged, match="KV cache"):
        model(TOKENS, past_key_values=base("llama")(TOKENS, use_cache=True).past_key_values)

    installed.layers[LAYER].b.mul_(2)

    with pytest.raises(ModelChanged, match="KV cache"):
        model(TOKENS[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("name", ["llama", "qwen", "gpt2"])
def test_generation_works_and_trips_nothing(name, tmp_path):
    adapt(base(name), tmp_path, target_modules="all-linear")
    with torch.inference_mode():
        installed = install_adapter(model := base(name), tmp_path)
        text = model.generate(TOKENS[:1], max_new_tokens=3, min_new_tokens=3, use_cache=True)
    assert text.shape == (1, 12)
    assert installed.identities({"all": []}, **CONTEXT)


def test_identities_repeat_and_follow_all_that_they_cover(folder):
    def identify(arithmetic="native", **changes):
        installed = install_adapter(base("llama"), folder, arithmetic=arithmetic)
        return list(installed.identities(ROLES, **CONTEXT | changes).values())

    every = [*identify(), *identify("peft"), *identify("merged")]
    every += [identity for part in CONTEXT for identity in identify(**{part: {"x": "y"}})]
    assert identify() == every[:2]
    assert len(set(every)) == len(every)


def test_roles_must_cover_the_adapter(folder):
    installed = install_adapter(base("llama"), folder)
    for roles in ({"head": ["lm_head"]}, {"rest": [], "typo": ["lm_hed"]}):
        with pytest.raises(UsageError, match="role"):
            installed.identities(roles, **CONTEXT)
    with installed.without_delta(), pytest.raises(HarnessError, match="switched off"):
        installed.identities(ROLES, **CONTEXT)


def test_a_layer_that_the_model_goes_around_gets_no_score(tmp_path):
    model = chain(first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    adapt(model, tmp_path, target_modules=["first", "second"])
    installed = install_adapter(model, tmp_path)

    model.first(torch.ones(4).bfloat16()) @ model.second.weight.T

    with pytest.raises(HarnessError, match="never ran, second"):
        installed.identities({"all": []}, **CONTEXT)


def test_the_drafter_example(tmp_path):
    train(tmp_path, steps=15)
    model, installed = score.install(tmp_path)

    assert score.acceptance(model)[0] > 0.6
    assert score.acceptance(score.make_base())[0] < 0.1
    identities = installed.identities(score.ROLES, **CONTEXT)
    assert identities["drafter"] != identities["markov"]
    assert "Fp8QuantDequant at blocks.*.kv_qdq and blocks.*.out_qdq" in installed.arithmetic
    assert model.norm.weight.dtype == model.confidence.weight.dtype == torch.float32

    tokens = torch.tensor([[1]])
    before, _ = model(tokens)
    model.markov.project.weight.neg_()
    assert not torch.equal(model(tokens)[0], before)
    assert list(model.markov.rows) == [1]
    with pytest.raises(ModelChanged, match=r"markov\.project"):
        installed.identities(score.ROLES, **CONTEXT)
