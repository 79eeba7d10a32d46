"""The gates of `model.quantize`, each with a fault that it must catch."""

from unittest.mock import patch

import pytest
import torch
from attrs import evolve

from harness.config import Runtime
from harness.errors import GateFailed
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.jobs import MODEL, Job, kernels_to_gate, plan, run_job
from harness.gates.ungated_base import gate_nf4
from harness.kernels import nf4
from harness.models.families.qwen3_5 import QWEN_SHAPES
from tests.evaluation.bench import torch_settings_kept

BENCH = Bench(Runtime(threads=1), QWEN_SHAPES["qwen3.5-0.8b"].for_device("cpu"), quantize=True)
READ, DEQUANTIZE, QUANTIZE = nf4.NF4.read, nf4._dequantize, nf4.quantize


def halves_swapped(packed, scales):
    return DEQUANTIZE(packed << 4 | packed >> 4, scales)


def scales_in_bf16(packed, scales):
    return DEQUANTIZE(packed, scales.bfloat16())


def one_code_off(weight):
    made = QUANTIZE(weight)
    made.packed[-1, -1] ^= 1
    return made


def always_the_first_expert(source, start, stop):
    return READ(source, 0, stop - start)


def wrong_in_a_backward(source, start, stop):
    is_in_backward = torch._C._current_graph_task_id() >= 0
    return READ(source, start, stop) * (1.01 if is_in_backward else 1)


def failures(mode, gate, precision, case):
    backend = "bitsandbytes" if gate == "nf4" else "torch"
    with torch_settings_kept():
        outcome = run_job(Job(mode, gate, case, Variant(BENCH, backend, precision)))
    assert outcome.status in ("pass", "fail"), outcome.obstacle
    return {figure.tensor for figure in outcome.report.failures}


def test_they_run_just_where_the_base_is_quantised():
    for bench, expected in ((BENCH, {"nf4", "quantized"}), (evolve(BENCH, quantize=False), set())):
        jobs = plan("parity", bench, [*kernels_to_gate(bench, "torch"), MODEL], ["torch"])
        assert {job.gate for job in jobs} & {"nf4", "quantized"} == expected


@pytest.mark.parametrize(
    ("case", "owner", "name", "fault", "tensor"),
    [
        ("nf4/bf16/values-one-block", nf4, "_dequantize", halves_swapped, "weight"),
        ("nf4/bf16/values-experts", nf4, "_dequantize", scales_in_bf16, "weight with FP32 scales"),
        ("nf4/fp32/values-blocks-across-rows", nf4, "quantize", one_code_off, "codes"),
        ("nf4/bf16/product-experts", nf4.NF4, "read", always_the_first_expert, "output"),
        ("nf4/fp32/product-blocks-across-rows", nf4.NF4, "read", wrong_in_a_backward, "dx"),
        ("quantized/fp32/training", nf4.NF4, "read", wrong_in_a_backward, "LoRA gradients"),
        ("quantized/bf16/scoring", nf4, "_dequantize", halves_swapped, "logits"),
    ],
)
def test_a_planted_fault_fails_a_case_that_passes_without_it(case, owner, name, fault, tensor):
    assert failures("parity", *case.split("/")) == set()
    with patch.object(owner, name, fault):
        assert tensor in failures("parity", *case.split("/"))


def test_a_weight_that_varies_fails_the_repeat_gate():
    calls = iter(range(1000))
    assert failures("repeat", "nf4", "fp32", "product") == set()
    with patch.object(nf4.NF4, "read", lambda *given: READ(*given) + next(calls)):
        assert "output" in failures("repeat", "nf4", "fp32", "product")


def test_a_command_with_no_pipeline_gates_it_too():
    with torch.inference_mode():
        gate_nf4("cpu")
    with patch.object(nf4, "_dequantize", halves_swapped), pytest.raises(GateFailed):
        gate_nf4("cpu")
