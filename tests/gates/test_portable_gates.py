"""The gates of `runtime.portable` on Qwen3.5, each with a fault that it must catch."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch

from harness.config import Runtime
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import MODEL, Job, kernels_to_gate, plan, run_job
from harness.gates.model import portable as gate
from harness.kernels.portable import attention, delta_rule, lora, sums
from harness.kernels.portable.operators import OPERATORS
from harness.models.families.qwen3_5 import QWEN_SHAPES
from tests.evaluation.bench import torch_settings_kept

pytestmark = pytest.mark.slow
BENCH = Bench(Runtime(threads=1, portable=True), QWEN_SHAPES["qwen3.5-0.8b"].for_device("cpu"))


def outcome(name, case, precision="fp32"):
    with torch_settings_kept():
        return run_job(Job("parity", name, case, Variant(BENCH, "portable", precision)))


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


def test_other_code_paths_give_the_same_bits_and_a_leak_shows():
    healthy = outcome("portable", "other-code-paths")
    assert (healthy.status, healthy.report.notes) == ("pass", {"controls_that_differed": 2})
    assert "the delta layer's sum" in {figure.tensor for figure in healthy.report.figures}
    with patch.dict(OPERATORS, rsqrt=lambda x: x.double().rsqrt().float()):
        leaky = outcome("portable", "other-code-paths")
    assert "the runs first part at the output of" in str(leaky.report.failures[0])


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
