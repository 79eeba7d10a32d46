import re
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from attrs import evolve

from harness.config.structuring import structure
from harness.data.rows import Row
from harness.errors import UsageError
from harness.gates.engine.workers import fresh_processes
from harness.kernels.binding import route_attention
from harness.kernels.launch import interpreter
from harness.kernels.ops.lora import adapted_linear
from harness.kernels.ops.loss import linear_cross_entropy
from harness.models.families.qwen3_5 import Qwen35, build_tiny
from harness.models.heads import Heads, NextToken
from harness.models.loading import Base
from harness.models.shapes import Shapes
from harness.training import step
from harness.training.config import Train
from harness.training.loop import train_lora
from harness.training.lora import add_lora, trainable
from harness.training.recompute import (
    GIB,
    choose,
    fit_budget,
    peak_bytes,
    recompute_layers,
    set_recomputing,
)

SMALL = Shapes(2, 1, 32, 1, 2, 16, 16, 4, hidden_size=32)
TORCH = Qwen35().backends("torch", "cpu", "fp32")
CONFIG = Train(steps=3, batch=4, micro_batch=2, dropout=0.2)
# The one long row is not in the first step.
ROWS = [Row(range(1, 200 if n == 5 else 9 + n), {"odd": n % 2}) for n in range(12)]
CLASSES = {"odd": 2}


def adapted(classes=CLASSES, **lora):
    base = build_tiny(SMALL, 0).float().requires_grad_(False)
    route_attention(base)
    torch.manual_seed(0)
    head = Heads.on(base, classes) if classes else NextToken.on(base)
    model = add_lora(
        Base(base, "model.", {}), head, rank=2, alpha=4, dropout=CONFIG.dropout, **lora
    )
    for name, tensor in model.named_parameters():
        if "lora_B" in name:  # at zero, A would have no gradient
            torch.nn.init.normal_(tensor, std=0.02)
    return model


def fitted(gib):
    model = adapted()
    with Qwen35().bind(TORCH, "cpu"):
        return model, fit_budget(model, ROWS, CONFIG, gib)


def train(model):
    steps = []
    with Qwen35().bind(TORCH, "cpu") as usage:
        peak = peak_bytes(model, lambda: steps.extend(train_lora(model, ROWS, CONFIG)))
    # The trained tensors move into one vector, and the profiler does not see the old ones go.
    peak -= sum(tensor.nbytes for tensor in trainable(model).values())
    return peak / GIB, (steps[-1].link, usage.summary())


@pytest.fixture(scope="module")
def least():
    with pytest.raises(
        UsageError, match=r"train.memory_gib is 1e-06, .* lower train.micro"
    ) as info:
        fitted(1e-6)
    return float(re.search(r"needs (\S+)", str(info.value))[1])


@pytest.mark.slow
def test_every_budget_is_kept_to_and_gives_the_same_chain_and_counts_of_calls(least):
    most, expected = train(adapted())
    assert most > 1.3 * least
    recomputed = []
    for gib in (least, most, 2 * most):
        model, choice = fitted(gib)
        peak, found = train(model)
        assert peak <= gib
        assert found == expected
        recomputed.append(choice.count("full"))
    assert recomputed[0] == 4 > recomputed[1] > recomputed[2] == 0


def test_validation_rows_longer_than_any_that_train_count_towards_the_need(least):
    long = [Row(range(1, 1500), {"odd": 0})]
    with Qwen35().bind(TORCH, "cpu"), pytest.raises(UsageError, match="this run needs"):
        fit_budget(adapted(), ROWS, CONFIG, least, long)


def test_the_need_that_the_error_names_is_close_to_the_real_peak(least):
    model = adapted()
    recompute_layers(model)
    assert 0.9 * least < train(model)[0] <= least


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (0, "full full full"),
        (9, "full selective selective"),
        (12, "selective selective selective"),
        (16, "selective selective none"),
        (21, "none none none"),
    ],
)
def test_every_layers_products_are_kept_before_any_cheap_part(room, expected):
    saved = {"full": [1] * 3, "selective": [5] * 3, "none": [8] * 3}
    assert choose(saved, room) == expected.split()


@pytest.fixture(scope="module")
def interpreting():
    pytest.importorskip("triton")
    with fresh_processes(1, "1", interpreter.ENVIRONMENT) as pool:
        yield lambda function: pool.submit(function).result()


def _fused_runs():
    """By the way of recomputing: the gradient, the receipt's counts, and the launches."""
    backends = Qwen35().backends("fla", "cpu", "fp32", delta="fused") | {"gdn": "torch"}
    model, runs = adapted(), {}
    for how in ("none", "selective", "full"):
        set_recomputing(model, how)
        with Qwen35().bind(backends, "cpu") as usage:
            _, gradient = step.loss_and_gradient(model, [ROWS[:1]], packed=True, stream="s")
        usage.require_ran(backward=True)
        launches = Counter(
            {name: usage.launches.matching(name) for name in ("delta_product", "glu_forward")}
        )
        runs[how] = gradient.tolist(), usage.summary(), launches
    return runs


@pytest.mark.slow
def test_the_fused_layers_recompute_no_product_that_the_backward_does_not_read(interpreting):
    runs = interpreting(_fused_runs)
    *expected, once = runs["none"]
    assert any(expected[0])
    assert list(runs["selective"][:2]) == list(runs["full"][:2]) == expected
    assert runs["selective"][2] - once == {"glu_forward": 4}
    assert (runs["full"][2] - once)["delta_product"] == once["delta_product"] - 4


def _kept_columns():
    """By rank: those of `x·Aᵀ` that the backward holds, and that no recomputing drops."""
    interpreter.prepare_interpreter()
    x, kept = torch.randn(3, 32), {}
    for rank in (16, 17):
        a, b = (torch.randn(shape, requires_grad=True) for shape in ((rank, 32), (32, rank)))
        lows = adapted_linear(x, torch.randn(32, 32), a, b, 1.0).grad_fn.lows
        kept[rank] = sum(low.shape[1] for low in lows or ())
    return kept


@pytest.mark.slow
def test_only_a_low_rank_keeps_its_down_projection(interpreting):
    assert interpreting(_kept_columns) == {16: 16, 17: 0}


def _fused_losses():
    """Of a language model, as training binds it: PyTorch's loss, the fused one, and bad labels."""
    model = adapted(None, targets=["down_proj", "in_proj_z"], rslora=True)
    parts, found = [[Row(ROWS[0].tokens, {}, start=3)]], []
    for backends in (TORCH, TORCH | {"lora": "fused"}):
        with Qwen35().bind(backends, "cpu") as usage:
            loss, gradient = step.loss_and_gradient(model, parts, stream="s")
        found.append((torch.cat([loss[None], gradient]), usage.launches.matching("cross_entropy")))
    x, weight = torch.randn(1, 16), torch.randn(20, 16)
    return found, [float(linear_cross_entropy(x, weight, torch.tensor([n]), 1)) for n in (-1, 20)]


@pytest.mark.slow
def test_the_fused_layer_follows_rslora_and_brings_the_fused_loss(interpreting):
    [(expected, none), (found, one)], outside = interpreting(_fused_losses)
    assert (none, one) == (0, 1)
    assert (found - expected)[1:].norm() < 0.02 * expected[1:].norm()
    assert float(found[0]) == pytest.approx(float(expected[0]), rel=1e-5)
    assert outside == [torch.inf] * 2


@pytest.mark.parametrize("classes", [None, CLASSES])
def test_a_loss_in_pieces_makes_each_logit_once_and_only_rounds_otherwise(classes):
    model, places = adapted(classes), []
    rows = ROWS[:5] if classes else [Row(row.tokens, {}, start=6) for row in ROWS[:2]]
    with Qwen35().bind(TORCH, "cpu"):
        whole = step.loss_and_gradient(model, [rows], stream="s")
        head = model.heads if classes else model.heads.layer
        head.register_forward_pre_hook(lambda _, inputs: places.append(len(inputs[0])))
        with patch.object(model, "places_at_once", 2):
            in_pieces = step.loss_and_gradient(model, [rows], stream="s")
    assert places == [2, 2, 1]
    torch.testing.assert_close(in_pieces, whole)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"memory_gib": 0}, "must be above 0"),
        ({"memory_gib": float("nan")}, "must be above 0"),
        ({"memory_gib": "24GB"}, "expected a number or null"),
        ({"memory_gib": 24, "gradient_checkpointing": True}, "gradient_checkpointing: false"),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused(params, message):
    with pytest.raises(UsageError, match=f"memory_gib: .*{message}"):
        structure(params, Train)
    assert structure({"memory_gib": 24}, Train) == evolve(Train(), memory_gib=24.0)
