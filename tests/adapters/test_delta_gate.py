"""The delta gate passes the real kernels, and fails each planted fault."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from harness.config import Runtime
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import Job, plan, run_job
from harness.gates.kernels import delta as gate
from harness.kernels.ops import delta_fused
from harness.kernels.ops.delta import Factors, composed
from harness.models.families.qwen3_5 import QWEN_SHAPES
from tests.evaluation.bench import torch_settings_kept

BENCH = Bench(Runtime("cpu", 1), QWEN_SHAPES["qwen3.5-9b"])


def outcome(case, backend="torch", mode="parity"):
    variant = Variant(BENCH, backend, "bf16" if backend == "torch" else "fp32")
    with torch_settings_kept():
        return run_job(Job(mode, "delta", case, variant))


def rounds_the_base_first(x, weight, factors, bias, out):
    base = composed(x, weight, None, bias, torch.empty_like(out, dtype=torch.bfloat16))
    return out.copy_(base + x.float() @ factors.a.T @ factors.b.T * factors.scale)


def rounds_a_factor(x, weight, factors, bias, out):
    rounded = Factors(factors.a.bfloat16().float(), factors.b, factors.scale)
    return composed(x, weight, rounded, bias, out)


def skips_the_last_row(x, weight, factors, bias, out):
    composed(x[:-1], weight, factors, bias, out[:-1])
    return out


def truncates(x, weight, factors, bias, out):
    total = composed(x, weight, factors, bias, torch.empty_like(out, dtype=torch.float32))
    cut = (total.view(torch.int32) & -0x10000).view(torch.float32)
    return out.copy_(total if out.dtype == torch.float32 else cut)


@pytest.mark.parametrize(
    "fault", [rounds_the_base_first, rounds_a_factor, skips_the_last_row, truncates]
)
def test_a_planted_fault_fails(fault, monkeypatch):
    assert outcome("torch-past-tile").status == "pass"
    monkeypatch.setattr(gate, "composed", fault)
    assert outcome("torch-past-tile").status == "fail"


def test_a_kernel_that_does_not_repeat_fails(monkeypatch):
    def noisy(*arguments):
        return composed(*arguments).add_(torch.randn(1, generator=noise) * 1e-6)

    noise = torch.Generator().manual_seed(0)
    assert outcome("torch-past-tile", mode="repeat").status == "pass"
    monkeypatch.setattr(gate, "composed", noisy)
    assert outcome("torch-past-tile", mode="repeat").status == "fail"


def interpreted():
    """In a process of its own: every case passes, and then two controls fail."""
    for job in plan("parity", BENCH, ["delta"], ["fla"]):
        found = run_job(job)
        assert found.status == "pass", (job.case, found.obstacle, found.report.failures)

    pack = delta_fused.pack
    delta_fused.pack = lambda f, dtype: pack(Factors(f.a, f.b.bfloat16().float(), f.scale), dtype)
    assert outcome("streamed-past-tile", "fused").status == "fail"

    delta_fused.fused = lambda *arguments, tiling: composed(*arguments)
    assert "silent fallback" in str(outcome("few-no-delta", "fused").report.failures[0])


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
def test_the_real_triton_kernels_in_the_interpreter():
    program = "from tests.adapters.test_delta_gate import interpreted; interpreted()"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
