"""What can be shown of `train.graphs`, and of the joined projections, without a GPU."""

from unittest.mock import patch

import pytest

from harness.config import Runtime
from harness.config.structuring import structure
from harness.errors import UsageError
from harness.gates.engine.execution import fresh_memory_as_nan
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import plan
from harness.gates.engine.results import summarise
from harness.gates.engine.workers import fresh_processes
from harness.gates.model import graphs as gate
from harness.gates.model.rows import recomputing
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows
from harness.gates.model.step import training_steps
from harness.kernels.launch import interpreter
from harness.kernels.ops import lora
from harness.kernels.packing import Packing
from harness.kernels.patching import replaced
from harness.models.families import PRESETS, family_of
from harness.models.families.qwen3_5 import QWEN_SHAPES
from harness.probe.params import Params
from harness.training.config import GatedTraining, Train
from harness.training.graphs import require_capturable
from harness.training.step import loss_and_gradient
from tests.gates.test_gated_training import PASSED
from tests.training.test_memory_budget import SMALL

FUSED = {"precision": "bf16", "delta": "fused", "graphs": True}
BENCH = Bench(Runtime(threads=1), QWEN_SHAPES["qwen3.5-0.8b"].for_device("cpu"))
INTERPRETED = Variant(Bench(Runtime(threads=1), SMALL), "fused", "fp32")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"delta": "peft"}, "train.delta: fused"),
        ({"packing": False}, "train.packing: true"),
        ({"memory_gib": 20}, "cannot go with train.memory_gib"),
        ({"gradient_checkpointing": True, "dropout": 0.1}, "needs train.dropout: 0"),
        ({"shard_base": True}, "the gathers of train.shard_base"),
    ],
)
def test_settings_that_a_graph_cannot_hold_are_refused(other, cause):
    assert structure(FUSED, Train).gated.graphs
    with pytest.raises(UsageError, match=f"graphs.*{cause}"):
        structure({"train": FUSED | other}, Params)


@pytest.mark.parametrize(
    ("preset", "use", "generic", "cause"),
    [
        ("qwen3.5-9b", "torch", False, "torch back end of gdn: set kernels.use: fla"),
        ("qwen3.5-9b", "fla", True, "generic family"),
        ("kimi-linear-48b-a3b", "fla", False, "of kda: turn train.graphs off"),
        ("qwen3-30b-a3b", "fla", False, "of routing: turn train.graphs off"),
    ],
)
def test_kernels_that_a_graph_cannot_hold_are_refused_by_name(preset, use, generic, cause):
    require_capturable(family_of(PRESETS["qwen3.5-9b"]), "fla")
    with pytest.raises(UsageError, match=cause):
        require_capturable(family_of(PRESETS[preset], generic=generic), use)


def test_a_receipt_vouches_for_graphs_only_where_their_gate_ran():
    def vouches(mode, device="cuda", preset="qwen3.5-9b", graphs=True):
        training, family = GatedTraining(graphs=graphs), family_of(PRESETS[preset])
        bench = Bench(Runtime(device=device), training=training, family=family)
        jobs = plan(mode, bench, ["model"], ["torch", "fla"])
        results = summarise(dict.fromkeys(jobs, PASSED), ["fla"], "")
        assert results.training["graphs"] == ("graphs/fused/bf16" in results.gates)
        return results.training["graphs"]

    for mode in ("parity", "repeat"):
        assert vouches(mode)
        assert not vouches(mode, graphs=False)
        # A frozen training may have moved here, so the gates still run.
        assert not vouches(mode, device="cpu")
        assert not vouches(mode, preset="kimi-linear-48b-a3b")


def filler_failures():
    with patch.object(gate, "_BATCHES", [None, (5, 9)]), fresh_memory_as_nan():
        report = gate.filler_rows(INTERPRETED)
    return len(report.figures), report.failures


def test_the_repeat_gate_of_graphs_trains_on_filled_rows():
    with patch.object(Packing, "of", wraps=Packing.of) as pack:
        losses = training_steps(Variant(BENCH, "torch", "fp32"), filled=True).function()["losses"]
    assert losses.isfinite().tolist() == [True] * 3
    assert sum(sum(call.args[0]) == 256 for call in pack.call_args_list) == 6


def joined_against_apart():
    model, parts, found = adapted_model(INTERPRETED), [draw_rows(5, 9)], []
    for tensor in model.parameters():
        tensor.data = tensor.data.bfloat16().float()  # as the backward rounds the factors
    apart = {"joined_projections": lora.project, "joined_with_glu": lora.project_gated}
    for functions in ({}, apart):
        with (
            replaced(lora, **functions),
            patch.object(lora, "join_backward", wraps=lora.join_backward) as join,
            patch.object(lora, "gated_linear", wraps=lora.gated_linear) as gated,
            bound_kernels(INTERPRETED) as usage,
        ):
            loss, gradient = loss_and_gradient(model, parts, packed=True)
        found.append((float(loss), usage.summary(), gradient, (join.call_count, gated.call_count)))
    (*same, joined, joins), (*expected, plain, none) = found
    return same == expected, joins, none, float((joined - plain).norm() / plain.norm())


@pytest.mark.slow
def test_on_the_real_kernels_filler_rows_and_joining_change_no_gradient():
    pytest.importorskip("fla")
    with fresh_processes(1, "1", interpreter.ENVIRONMENT) as pool:
        assert pool.submit(filler_failures).result() == (2, [])
        assert pool.submit(lambda: recomputing(INTERPRETED, 0.0).required().tensors).result() == 2
        *counts, error = pool.submit(joined_against_apart).result()
    assert counts == [True, (8, 4), (0, 0)]
    assert error < 1e-5
