from types import SimpleNamespace

import pytest
import torch

from harness.errors import HarnessError, KernelDidNotRun, NotRun
from harness.gates.require import require_gated, require_gated_launches
from harness.kernels import packages
from harness.kernels.launch.launches import Launches, pinned_launches
from harness.kernels.ops import conv_fused, lora, pointwise
from harness.kernels.packages import qwen_module, transformers_torch_path
from harness.kernels.packing import Packing
from harness.kernels.usage import Usage
from harness.models.families.qwen3_5 import Qwen35, build_tiny
from harness.models.shapes import Shapes
from harness.receipts.receipt import Inputs, Receipt

TORCH = Qwen35().backends("torch", "cpu", "fp32")
RUNTIME = {"packages": {"fla": {"sha256": "a"}}}


def test_the_torch_path_is_the_function_and_not_its_dispatcher():
    function = transformers_torch_path("torch_chunk_gated_delta_rule")
    assert function.__code__.co_filename == qwen_module().__file__
    assert function is not qwen_module().torch_chunk_gated_delta_rule


def test_every_layer_calls_the_bound_back_end_and_the_binding_ends():
    model = build_tiny(Shapes(2, 1, 32, 1, 2, 16, 16, 4, hidden_size=32), 0).model.float()
    tokens = torch.arange(10).view(2, 5)
    with Qwen35().bind(TORCH, "cpu") as usage:
        with pytest.raises(KernelDidNotRun, match="never called"):
            usage.require_ran(backward=False)
        bound = model(input_ids=tokens).last_hidden_state
        with pytest.raises(HarnessError, match="takes no mask"):
            model(input_ids=tokens, attention_mask=tokens > 2)
    calls = dict(usage.calls)
    torch.testing.assert_close(bound, model(input_ids=tokens).last_hidden_state)
    assert calls == usage.calls == {"gdn": 2, "conv": 2, "attention": 3}


def test_a_fallback_in_some_calls_only_is_seen():
    usage = Usage({"conv": "fla"})
    usage.calls["conv"] = 4
    usage.launches.counts["causal_conv1d_fwd_kernel"] = 3
    with pytest.raises(KernelDidNotRun, match="silent fallback"):
        usage.require_ran(backward=False)


def test_without_triton_the_message_names_the_setting(monkeypatch):
    monkeypatch.setattr(packages, "find_spec", lambda name: None)
    with pytest.raises(NotRun, match=r"kernels.backends: \[torch\]"):
        packages.require_triton("cpu")


@pytest.mark.parametrize(
    ("name", "module"), [("chunk_kda", "fla.ops.absent"), ("absent", "fla.ops.kda")]
)
def test_a_kernel_that_fla_lacks_is_not_run(monkeypatch, name, module):
    pytest.importorskip("fla")
    monkeypatch.setattr(packages, "require_triton", lambda device: None)
    with pytest.raises(NotRun, match=f"has no {name}"):
        packages.fla_function(name, module, device="cpu")


def test_a_config_is_chosen_by_rule_and_one_that_does_not_fit_gives_way():
    triton = pytest.importorskip("triton")
    tried = []

    def kernel(size):
        raise AssertionError("the launcher below stands for the compiled kernel")

    def launch(size, *, num_warps, TILE, **_):
        tried.append((TILE, num_warps))
        if size * TILE > 100:
            raise triton.runtime.errors.OutOfResources(size * TILE, 100, "shared memory")

    configs = [triton.Config({"TILE": t}, num_warps=w) for w in (2, 4) for t in (64, 32)]
    tuner = triton.runtime.Autotuner(
        SimpleNamespace(fn=kernel, run=launch), ["size"], configs, ["size"], None, None
    )
    with pinned_launches() as launches:
        for size in (2, 2, 1):
            tuner.run(size)
        assert tried == [(64, 4), (32, 4), (32, 4), (64, 4)]
        with pytest.raises(NotRun, match="none of the launch configs"):
            tuner.run(9)
    assert len(launches.configs["kernel"]) == 2


def gates(**backends):
    results = {"backends": backends, "launch_configs": {"scan": ["warps=4"]}}
    return {
        stage: Receipt(stage, "pass", Inputs(runtime=RUNTIME), {}, results)
        for stage in ("parity", "repeat")
    }


@pytest.mark.parametrize(
    ("runtime", "backend", "precision", "message"),
    [
        ({"packages": {"fla": {"sha256": "b"}}}, "fla", "fp32", "packages.fla.sha256 was 'a'"),
        (RUNTIME, "torch", "fp32", "did not gate the torch back end of gdn"),
        (RUNTIME, "fla", "bf16", "in bf16"),
    ],
)
def test_a_back_end_is_cleared_only_as_it_was_gated(runtime, backend, precision, message):
    upstream = gates(gdn={"fla": ["fp32"]})
    require_gated(upstream, RUNTIME, {"gdn": "fla"}, "fp32")
    with pytest.raises(HarnessError, match=message):
        require_gated(upstream, runtime, {"gdn": backend}, precision)


def test_a_launch_config_that_parity_never_saw_is_refused():
    require_gated_launches(gates(), Launches(configs={"scan": {"warps=4"}}))
    with pytest.raises(HarnessError, match="scan ran with warps=8"):
        require_gated_launches(gates(), Launches(configs={"scan": {"warps=8"}}))


def test_the_fused_kernels_refuse_a_weight_that_would_get_no_gradient():
    x, weight = torch.ones(1, 2, 4), torch.ones(4, 4, requires_grad=True)
    for call in (
        lambda: pointwise.norm(x, weight[0], 1e-6),
        lambda: conv_fused.split_conv(x, weight, [4]),
        lambda: lora.adapted_linear(x, weight, weight, weight, 1.0),
    ):
        with pytest.raises(HarnessError, match="gives no gradient to the base's weights"):
            call()


def test_packed_rows_list_their_chunks_as_fla_does():
    index = pytest.importorskip("fla.ops.utils.index")
    packing = Packing.of([64, 1, 130], "cpu")
    assert packing.bounds.tolist() == [0, 64, 65, 195]
    assert packing.chunks.tolist() == index.prepare_chunk_indices(packing.bounds, 64).tolist()
