"""What only compiled BF16 kernels can show. Each runs where determinism is set before fla loads."""

from unittest.mock import patch

import pytest
import torch

from harness.config import Runtime
from harness.gates.engine.gate import Bench, Variant
from harness.gates.engine.workers import fresh_processes
from harness.gates.model.rows import same_as_scored
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows
from harness.gates.model.step import gradient_parity
from harness.kernels.ops import lora
from harness.models.determinism import set_determinism
from harness.models.families.qwen3_5 import QWEN_SHAPES, Qwen35
from harness.training.step import loss_and_gradient, precompile

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.xdist_group("gpu-gates"),
]

BENCH = Bench(Runtime(device="cuda"), QWEN_SHAPES["qwen3.5-9b"])
FUSED = Variant(BENCH, "fused", "bf16")


@pytest.fixture(scope="module")
def afresh():
    with fresh_processes(1, "1") as pool:
        pool.submit(set_determinism, BENCH.runtime, 0).result()
        yield lambda function: pool.submit(function).result()


@pytest.mark.parametrize("generates", [False, True])
def test_the_fused_layer_trains_what_is_scored_and_pefts_does_not(afresh, generates):
    def failures():
        variants = FUSED, Variant(BENCH, "fla", "bf16")
        return [len(same_as_scored(each, generates=generates).failures) for each in variants]

    assert afresh(failures) == [0, 6]


def test_logits_that_training_rounds_are_not_those_scored(afresh):
    def rounded(layer, hidden):
        return lora.wide_linear(hidden, layer.weight).bfloat16().float()

    def failures():
        with patch.object(lora, "fused_logits", rounded):
            return len(same_as_scored(FUSED, generates=True).failures)

    assert afresh(failures) == 6


def test_a_fused_layer_that_leaves_out_the_scale_fails_gradient_parity(afresh):
    def failures():
        healthy = lora.adapted_linear
        with patch.object(lora, "adapted_linear", lambda *a: healthy(*a[:4], 1.0, *a[5:])):
            faulty = gradient_parity(FUSED)
        return [bool(report.failures) for report in (gradient_parity(FUSED), faulty)]

    assert afresh(failures) == [False, True]


def test_compiling_ahead_changes_no_bit(afresh):
    # Out here, or cloudpickle would take `.backends` for torch's, which it cannot pickle.
    backends = Qwen35().backends("fla", "cuda", "bf16", delta="fused")

    def same():
        gradients = []
        for ahead in (True, False):
            model, rows = adapted_model(FUSED, dropout=0.1), draw_rows(70, 9)
            if ahead:
                precompile(model, rows, backends, packed=True)
            with bound_kernels(FUSED):
                gradients.append(loss_and_gradient(model, [rows], packed=True)[1])
        return torch.equal(*gradients) and bool(gradients[0].any())

    assert afresh(same)
