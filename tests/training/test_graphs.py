"""What can be shown of `train.graphs`, and of the joined projections, without a GPU."""

from unittest.mock import patch

import pytest
from attrs import evolve

from harness.config import Runtime
from harness.config.structuring import structure
from harness.errors import UsageError
from harness.gates.engine.execution import fresh_memory_as_nan
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import plan
from harness.gates.engine.workers import fresh_processes
from harness.gates.model import graphs as gate
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows, require_gateable
from harness.kernels.launch import interpreter
from harness.kernels.ops import lora
from harness.models.families import PRESETS, family_of
from harness.models.families.qwen3_5 import QWEN_SHAPES
from harness.training.config import GatedTraining, Train
from harness.training.graphs import require_capturable
from harness.training.step import loss_and_gradient

FUSED = {"precision": "bf16", "delta": "fused", "graphs": True}
BENCH = Bench(Runtime(threads=1), QWEN_SHAPES["qwen3.5-0.8b"].for_device("cpu"))
INTERPRETED = Variant(BENCH, "fused", "fp32")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"delta": "peft"}, "train.delta: fused"),
        ({"packing": False}, "train.packing: true"),
        ({"memory_gib": 20}, "keeps every activation"),
        ({"gradient_checkpointing": True}, "keeps every activation"),
    ],
)
def test_settings_that_a_graph_cannot_hold_are_refused(other, cause):
    assert structure(FUSED, Train).gated.graphs
    with pytest.raises(UsageError, match=f"graphs.*{cause}"):
        structure(FUSED | other, Train)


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


def test_the_graphs_are_gated_if_they_will_train_and_only_on_a_gpu():
    def gates(graphs):
        bench = Bench(Runtime(device="cuda"), training=GatedTraining(graphs=graphs))
        return {job.gate for job in plan("parity", bench, ["model"], ["torch", "fla"])}

    assert gates(graphs=True) - gates(graphs=False) == {"graphs"}
    with pytest.raises(UsageError, match="need the device cuda"):
        require_gateable(evolve(BENCH, training=GatedTraining(graphs=True)), "fla")


def filler_failures():
    with patch.object(gate, "_BATCHES", [None, (5, 9)]), fresh_memory_as_nan():
        report = gate.filler_rows(INTERPRETED)
    return len(report.figures), report.failures


def joined_against_apart():
    model, parts, found = adapted_model(INTERPRETED), [draw_rows(5, 9)], []
    for tensor in model.parameters():
        tensor.data = tensor.data.bfloat16().float()  # as the backward rounds the factors
    for project in (lora.joined_projections, lora.project):
        with (
            patch.object(lora, "joined_projections", project),
            patch.object(lora, "join_backward", wraps=lora.join_backward) as join,
            bound_kernels(INTERPRETED) as usage,
        ):
            loss, gradient = loss_and_gradient(model, parts, packed=True)
        found.append((float(loss), usage.summary(), gradient, join.call_count))
    (*same, joined, joins), (*expected, apart, none) = found
    return same == expected, joins, none, float((joined - apart).norm() / apart.norm())


@pytest.mark.slow
def test_on_the_real_kernels_filler_rows_and_joining_change_no_gradient():
    pytest.importorskip("fla")
    with fresh_processes(1, "1", interpreter.ENVIRONMENT) as pool:
        assert pool.submit(filler_failures).result() == (2, [])
        *counts, error = pool.submit(joined_against_apart).result()
    assert counts == [True, 8, 0]
    assert error < 1e-5
