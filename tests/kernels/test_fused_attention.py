"""Our attention kernel without a cap. Only a Hopper chooses it, so here it is interpreted."""

from unittest.mock import patch

import pytest
from attrs import evolve

from harness.config import Runtime
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import Job, plan, run_job
from harness.gates.engine.workers import fresh_processes
from harness.kernels import attention
from harness.kernels.launch import interpreter
from harness.kernels.ops import attention_fused
from harness.models.families import PRESETS, family_of
from harness.models.families.qwen3_5 import QWEN_SHAPES
from harness.training.graphs import uncapturable

# A head size that has to be padded.
BENCH = Bench(
    Runtime(threads=1), evolve(QWEN_SHAPES["qwen3.5-0.8b"].for_device("cpu"), head_dim=24)
)
CASES = [
    *("length-1", "past-boundary", "sharp-scores", "non-contiguous", "time-major"),
    *("packed", "packed-length-1", "window-packed", "narrow-values-packed"),
]


def on_a_hopper():
    return patch.object(attention, "is_hopper", lambda device: device == "cuda")


@pytest.mark.parametrize(
    ("preset", "use", "precision", "backend"),
    [
        ("qwen3.5-9b", "fla", "bf16", "fused"),
        ("qwen3.5-9b", "fla", "fp32", "composed"),
        ("qwen3.5-9b", "torch", "bf16", "flash"),
        ("qwen3-30b-a3b", "fla", "bf16", "flash"),
    ],
)
def test_whichever_attention_a_hopper_chooses_is_gated(preset, use, precision, backend):
    family = family_of(PRESETS[preset])
    with on_a_hopper():
        assert family.backends(use, "cuda", precision)["attention"] == backend
        assert family.backends(use, "cpu", precision)["attention"] == "flash"
        for mode in ("parity", "repeat"):
            jobs = plan(mode, Bench(Runtime(device="cuda")), ["attention"], [use])
            assert f"attention/{backend}/{precision}" in {job.title for job in jobs}


def test_other_gpus_keep_pytorchs_attention_and_a_graph_holds_either():
    family = family_of(PRESETS["qwen3.5-9b"])
    with patch.object(attention, "is_hopper", lambda _: False):
        assert family.backends("fla", "cuda", "bf16")["attention"] == "flash"
        assert uncapturable(family, "fla") is None
    with on_a_hopper():
        assert uncapturable(family, "fla") is None


def status(case):
    outcome = run_job(Job("parity", "attention", case, Variant(BENCH, "fused", "fp32")))
    return outcome.obstacle or outcome.status


def with_rows_run_together():
    healthy = attention_fused.fused_attention
    with patch.object(attention_fused, "fused_attention", lambda *qkv, **_: healthy(*qkv)):
        return status("packed")


@pytest.mark.slow
def test_it_passes_the_gate_of_attention_and_a_leak_does_not():
    pytest.importorskip("triton")
    with fresh_processes(1, "1", interpreter.ENVIRONMENT) as pool:
        assert dict(zip(CASES, pool.map(status, CASES), strict=True)) == dict.fromkeys(
            CASES, "pass"
        )
        assert pool.submit(with_rows_run_together).result() == "fail"
