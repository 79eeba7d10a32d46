import json

import pytest
import torch
from attrs import asdict, evolve

from harness.data.batches import shuffled_steps
from harness.data.rows import MISSING, Row
from harness.errors import HarnessError, UsageError
from harness.identity.adapter import Note
from harness.identity.weights import digest_tensors, digest_weights
from harness.models.families.qwen3_5 import QWEN_SHAPES, Qwen35, build_tiny, save_tiny
from harness.models.heads import Heads
from harness.models.loading import load_base
from harness.models.shapes import Shapes, read_shapes
from harness.training.config import Train
from harness.training.loop import train_lora
from harness.training.lora import add_lora, save_adapter
from harness.training.optimizer import Rates, learning_rate

SMALL = Shapes(2, 1, 32, 1, 2, 16, 16, 4, hidden_size=32)
ROWS = [
    Row([token] * (1 + token % 3), {"odd": token % 2, "never": MISSING}) for token in range(1, 9)
]
CONFIG = Train(steps=12, batch=8, micro_batch=4, lr=0.02)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_tiny(build_tiny(SMALL, 0), SMALL, folder)
    return folder


def train(base, config, spoil=None):
    loaded = load_base(base).place("cpu", "fp32")
    torch.manual_seed(config.seed)
    heads = Heads.on(loaded.model, {"odd": 2, "never": 3})
    model = add_lora(loaded, heads, rank=2, alpha=4, dropout=config.dropout)
    if spoil:
        model.heads["odd"].bias.register_hook(spoil)
    with Qwen35().bind(Qwen35().backends("torch", "cpu", "fp32"), "cpu"):
        return model, train_lora(model, ROWS, config)


def test_training_learns_though_one_head_has_no_label(base):
    _, steps = train(base, CONFIG)
    assert steps[-1].loss < steps[0].loss / 4


def test_the_chain_repeats_and_parts_at_the_first_step_that_differs(base):
    config = evolve(CONFIG, steps=3, warmup=0.0)
    first, again, longer = (
        [step.link for step in train(base, each)[1]]
        for each in (config, config, evolve(config, steps=4))
    )
    assert first == again
    assert [one == other for one, other in zip(first, longer, strict=False)] == [True, False, False]


@pytest.mark.parametrize("steps", [2, 5])
def test_a_gradient_that_is_not_finite_stops_the_run_even_at_its_last_step(base, steps):
    factors = iter([1, 1, 1, torch.nan, *[1] * 6])  # two micro-batches a step
    with pytest.raises(HarnessError, match="at step 2 the loss or a gradient is not finite"):
        train(base, evolve(CONFIG, steps=steps), lambda gradient: gradient * next(factors))


def test_dropout_is_on_and_packing_changes_only_the_rounding(base):
    config = evolve(CONFIG, steps=3)
    packed, padded, dropped = (
        train(base, evolve(config, **changes))[1][-1].loss
        for changes in ({}, {"packing": False}, {"dropout": 0.5})
    )
    assert packed == pytest.approx(padded, rel=1e-4)
    assert packed != pytest.approx(dropped, rel=1e-3)


def test_each_epoch_has_every_row_once_and_a_step_needs_no_history():
    rows_of = shuffled_steps(range(10), 4, seed=0)
    drawn = [row for step in range(1, 6) for row in rows_of(step)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]
    assert shuffled_steps(range(10), 4, seed=0)(3) == drawn[8:12]


def test_the_rate_rises_to_its_peak_and_never_reaches_zero():
    rates = [
        learning_rate(n, Rates.of(Train(steps=10, warmup=0.2, lr=8.0), 1)) for n in range(1, 11)
    ]
    assert rates == [4, 8, 8, 7, 6, 5, 4, 3, 2, 1]


def test_a_saved_adapter_has_sorted_targets_and_no_path(base, tmp_path):
    save_adapter(train(base, evolve(CONFIG, steps=1))[0], tmp_path, Note(root="model."))
    text = (tmp_path / "adapter_config.json").read_text()
    targets = json.loads(text)["target_modules"]
    assert targets == sorted(targets)
    assert {"q_proj", "in_proj_qkv", "down_proj"} <= set(targets)
    assert str(base) not in text


def test_the_tiny_model_is_its_seed_and_loads_as_stored(base):
    assert digest_tensors(build_tiny(SMALL, 0).state_dict()) == digest_weights(base)
    assert digest_tensors(build_tiny(SMALL, 1).state_dict()) != digest_weights(base)
    assert load_base(base, head=True).identify()["loaded"] == digest_weights(base)


def test_a_base_that_lacks_a_weight_is_refused(tmp_path):
    model = build_tiny(SMALL, 0)
    del model.model.layers[1].linear_attn.dt_bias
    save_tiny(model, SMALL, tmp_path)
    with pytest.raises(UsageError, match="dt_bias"):
        load_base(tmp_path)


def test_a_cpu_keeps_the_head_ratios_and_sizes():
    real = QWEN_SHAPES["qwen3.5-9b"]
    assert real.for_device("cuda") == real
    assert real.for_device("cpu") == Shapes(4, 1, 256, 1, 2, 128, 128, 4, hidden_size=256)


def test_shapes_come_from_a_wrappers_text_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": asdict(SMALL)}))
    assert read_shapes(tmp_path) == SMALL
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "head_dim": 64}))
    with pytest.raises(UsageError, match="linear_num_key_heads"):
        read_shapes(tmp_path)
