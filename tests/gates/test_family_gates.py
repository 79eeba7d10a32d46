"""The model gates on each family's proxy, and the new kernels' gates in PyTorch."""

import pytest
import torch
from attrs import evolve
from transformers import OPTConfig

from benchmarks.faults.catalogue import FAULTS
from benchmarks.faults.trial import BENCH, bench_of, cases_over
from harness.gates.engine.gate import Variant
from harness.gates.engine.jobs import MODEL, plan, run_job
from harness.gates.model.choices import held_choices
from harness.gates.model.setup import adapted_model, all_logits, bound_kernels, draw_rows
from harness.kernels import routing
from harness.models.families import PRESETS
from harness.models.families.decoder import Decoder
from harness.training.config import GatedTraining
from tests.evaluation.bench import torch_settings_kept
from tests.models.published import PUBLISHED

LEAKS = [name for name in FAULTS if name.endswith("runs packed rows together") and ": " in name]


@pytest.fixture(autouse=True)
def _settings_kept():
    with torch_settings_kept():
        yield


def failures(jobs):
    outcomes = {job.name: run_job(job) for job in jobs}
    assert outcomes
    return {
        name: one.obstacle or str(one.report.worst)
        for name, one in outcomes.items()
        if one.status != "pass"
    }


def in_fp32(bench):
    return [
        job for job in plan("parity", bench, [MODEL], ["torch"]) if job.variant.precision == "fp32"
    ]


@pytest.mark.parametrize("preset", [*PUBLISHED, "qwen3-30b-a3b+generic"])
def test_a_family_passes_the_model_gates(preset):
    assert failures(in_fp32(bench_of(preset))) == {}


@pytest.mark.parametrize("preset", ["qwen3-30b-a3b", "nemotron-3-nano-30b-a3b"])
def test_lora_on_routed_experts_passes_the_model_gates(preset):
    bench = evolve(bench_of(preset), training=GatedTraining(("experts", "q_proj")))
    assert failures(job for job in in_fp32(bench) if "all-linear" not in job.case) == {}


@pytest.mark.parametrize(
    "kernel",
    [
        "routing",
        "experts",
        "ssd",
        "gated_norm",
        "gated_conv",
        "capped_attention",
        "sparse_attention",
    ],
)
def test_a_kernel_passes_in_pytorch(kernel):
    assert failures(plan("parity", BENCH, [kernel], ["torch"])) == {}


def test_a_leak_is_planted_in_every_family():
    assert {name.partition(":")[0] for name in LEAKS} == PRESETS.keys() - {"qwen3.5-0.8b"}


@pytest.mark.parametrize("fault", LEAKS)
def test_a_leak_in_any_kernel_of_any_family_is_caught(fault):
    (job,) = cases_over(fault)
    with FAULTS[fault].planted():
        outcome = run_job(job)
    assert (outcome.status, outcome.obstacle) == ("fail", "")
    assert "logits of row 2" in {figure.tensor for figure in outcome.report.failures}


def test_a_faint_leak_is_within_the_tolerance_and_changes_bits():
    fault = "SSD: a millionth of the token before leaks in"
    with FAULTS[fault].planted():
        assert list(failures(cases_over(fault))) == ["parity/packing/torch/fp32/leak"]


def test_held_routing_follows_the_tokens_and_not_the_router():
    variant, rows, seen = Variant(bench_of("qwen3-30b-a3b"), "torch", "fp32"), draw_rows(9), []
    model = adapted_model(variant)
    layer = model.backbone.layers[0].mlp
    layer.experts.register_forward_pre_hook(lambda _, given: seen.append(given[1]))

    def same_with_the_router_reversed():
        with bound_kernels(variant, backward=False):
            for _ in range(2):
                all_logits(model, rows)
                layer.gate.weight.neg_()
        return torch.equal(*seen[-2:])

    choose = routing.choose
    with held_choices():
        assert same_with_the_router_reversed()
    assert not same_with_the_router_reversed()
    assert routing.choose is choose
    assert "topk" not in vars(torch.Tensor)


def test_opt_has_a_proxy_though_its_embedding_has_a_width_of_its_own(tmp_path):
    config, family = OPTConfig(), Decoder()
    shapes = family.write_proxy(tmp_path, config, tmp_path, "cpu", 0, remote_code=False)
    jobs = in_fp32(evolve(BENCH, shapes=shapes, tiny=tmp_path, family=family))
    assert failures(job for job in jobs if job.gate == "gradient-parity") == {}
