"""The gates of `runtime.portable` on Qwen3.5, each with a fault that it must catch."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from attrs import evolve

from harness.config import Runtime
from harness.data.batches import collate_widened
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import MODEL, Job, kernels_to_gate, plan, run_job
from harness.gates.model import portable as gate
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows
from harness.kernels.portable import attention, delta_rule, lora, sums
from harness.kernels.portable.mode import portable_arithmetic
from harness.kernels.portable.operators import OPERATORS
from harness.models.families.qwen3_5 import QWEN_SHAPES
from harness.training.config import GatedTraining
from harness.training.graphs import graphs_of
from harness.training.step import count_present_labels
from tests.evaluation.bench import torch_settings_kept

pytestmark = pytest.mark.slow
BENCH = Bench(Runtime(threads=1, portable=True), QWEN_SHAPES["qwen3.5-0.8b"].for_device("cpu"))


def outcome(name, case, precision="fp32", bench=BENCH):
    with torch_settings_kept():
        return run_job(Job("parity", name, case, Variant(bench, "portable", precision)))


def test_every_kernel_in_use_is_gated_in_both_precisions_on_either_device():
    for device in ("cpu", "cuda"):
        bench = Bench(Runtime(device=device, portable=True))
        jobs = plan("parity", bench, [*kernels_to_gate(bench, "portable"), MODEL], ["portable"])
        titles = {job.title for job in jobs}
        assert {job.variant.backend for job in jobs} == {"portable"}
        for kernel in ("gdn", "conv", "attention", "lora", "gradient-parity"):
            assert {f"{kernel}/portable/fp32", f"{kernel}/portable/bf16"} <= titles
        assert {"delta/portable/bf16", "portable/portable/fp32"} <= titles
    assert "portable" not in {job.gate for job in plan("parity", BENCH, [MODEL], ["torch", "fla"])}


@pytest.mark.parametrize(
    ("name", "case", "fault"),
    [
        ("gdn", "strong-decay", patch.object(sums, "_MOST_BITS", 16)),
        ("conv", "past-boundary", patch.dict(OPERATORS, silu_backward=lambda dy, x: dy)),
        ("attention", "outliers", patch.object(attention, "_causal_product", torch.matmul)),
        ("delta", "one-token", patch.object(sums, "_MOST_BITS", 16)),
        ("packing", "causality", patch.object(attention, "_causal_product", torch.matmul)),
        ("packing", "causality", patch.object(delta_rule, "causal_product", sums.product)),
        (
            "lora",
            "past-tile",
            patch.object(lora, "operand", lambda x, axis: sums.on_grid(x, axis, 12)),
        ),
        ("gradient-parity", "against-references", patch.dict(OPERATORS, cos=torch.sin)),
    ],
)
def test_a_gate_passes_the_portable_kernel_and_not_a_wrong_one(name, case, fault):
    precision = "bf16" if name == "delta" else "fp32"
    assert outcome(name, case, precision).status == "pass"
    with fault:
        assert outcome(name, case, precision).status == "fail"


def test_with_graphs_a_cpu_pads_the_rows_as_a_gpu_would():
    variant = Variant(BENCH, "portable", "fp32")
    with torch_settings_kept(), portable_arithmetic():
        model, rows = adapted_model(variant), draw_rows(5, 33)
        with (
            bound_kernels(variant) as usage,
            patch.object(model, "hidden", wraps=model.hidden) as spy,
        ):
            assert graphs_of(model, usage)(rows, count_present_labels(rows)).isfinite().all()
    (tokens, packing), _ = spy.call_args
    assert (tokens.shape, packing) == ((2, 64), None)


def test_the_gate_of_graphs_sees_padding_that_moves_the_loss():
    def shifted(rows, device, limit):
        return evolve(batch := collate_widened(rows, device, limit), places=batch.places + 1)

    bench = evolve(BENCH, training=GatedTraining(graphs=True))
    assert outcome("graphs", "filler-rows", bench=bench).status == "pass"
    with patch("harness.training.graphs.collate_widened", shifted):
        assert outcome("graphs", "filler-rows", bench=bench).status == "fail"


def test_a_leak_shows_under_other_code_paths():
    """The pipelines of tests/pipeline pass this gate in good health."""
    with patch.dict(OPERATORS, rsqrt=lambda x: x.double().rsqrt().float()):
        leaky = outcome("portable", "other-code-paths")
    assert "the runs first part at the output of" in str(leaky.report.failures[0])
    assert leaky.report.notes == {"controls_that_differed": 2}
    assert "the delta layer's sum" in {figure.tensor for figure in leaky.report.figures}


def test_it_cannot_tell_where_the_ordinary_arithmetic_agrees_too():
    once = functools.cache(functools.partial(gate._observe_both, BENCH))
    with torch_settings_kept():
        once()
    with (
        patch.object(gate, "_observe_both", lambda _: once()),
        patch.object(gate, "fresh_processes", lambda *_: ThreadPoolExecutor(1)),
    ):
        found = outcome("portable", "other-code-paths")
    assert (found.status, "cannot tell" in found.obstacle) == ("not run", True)
