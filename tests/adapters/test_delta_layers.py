"""One rounding, in every kind of layer; and the base's own steps stay where they were."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4GroupedLinear
from transformers.pytorch_utils import Conv1D

from examples.drafter.model import Fp8QuantDequant
from examples.drafter.train import save
from harness import install_adapter
from harness.adapters import DeltaLinear, GroupedDeltaLinear
from harness.errors import UsageError
from tests.adapters.zoo import adapt, chain, distance, edit_config, refusal


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def drawn(inputs=256, outputs=192, rank=8):
    linear = nn.Linear(inputs, outputs).bfloat16()
    a, b = torch.randn(rank, inputs) * 0.03, torch.randn(outputs, rank) * 0.03
    x = torch.randn(3, 20, inputs).bfloat16()
    weight = linear.weight.double() + 2 * b.double() @ a.double()
    return linear, a, b, x, (x.double() @ weight.T + linear.bias.double()).detach()


def share_right(found, exact):
    return float((found == exact.bfloat16()).double().mean())


def test_only_the_native_arithmetic_is_correctly_rounded():
    linear, a, b, x, exact = drawn()
    native, peft, merged = (
        share_right(DeltaLinear(linear, a, b, 2.0, arithmetic=name)(x), exact)
        for name in ("native", "peft", "merged")
    )
    assert native > 0.999
    assert max(peft, merged) < 0.85


def test_a_delta_that_a_merge_rounds_away_survives():
    linear = nn.Linear(64, 4, bias=False).bfloat16()
    linear.weight.data = torch.tensor([1.0, -1.0]).repeat(4, 32).bfloat16()
    factors, x = (torch.ones(1, 64), torch.full((4, 1), 2.0**-12)), torch.ones(64).bfloat16()
    assert DeltaLinear(linear, *factors)(x).tolist() == [2**-6] * 4
    assert DeltaLinear(linear, *factors, arithmetic="merged")(x).tolist() == [0] * 4


def test_fp32_output_a_buffer_and_the_bytes():
    linear, a, b, x, exact = drawn()
    layer, out = DeltaLinear(linear, a, b, 2.0), torch.full(exact.shape, torch.nan)

    assert layer(x, out=out) is out
    assert distance(out, exact) < 1e-6
    assert torch.equal(layer(x, out_dtype=torch.float32), out)
    assert torch.equal(layer(x), out.bfloat16())
    assert layer(x[:0]).shape == (0, 20, 192)
    assert layer.nbytes == 4 * 8 * (256 + 192)


def test_bad_arguments_are_named():
    linear, a, b, x, _ = drawn(16, 16)
    layer = DeltaLinear(linear, a, b)
    for out in (
        torch.empty(3, 20, 15),
        torch.empty(3, 16, 20).mT,
        torch.empty(3, 20, 16).half(),
        x,
    ):
        with pytest.raises(UsageError, match=r"out must|BF16 or FP32"):
            layer(x, out=out)
    with pytest.raises(UsageError, match="must end in 16"):
        layer(x[..., :8])
    with pytest.raises(UsageError, match="shapes"):
        DeltaLinear(linear, a, b[:, :3])
    with pytest.raises(UsageError, match="cannot adapt"):
        DeltaLinear(DeepseekV4GroupedLinear(4, 4, 2))


def test_autocast_does_not_round_the_factors():
    linear, a, b, x, _ = drawn()
    layer = DeltaLinear(linear, a, b, 2.0)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = layer(x)
    assert torch.equal(under_autocast, layer(x))


def test_a_transposed_layer():
    linear, a, b, x, exact = drawn()
    conv = Conv1D(192, 256)
    conv.weight.data, conv.bias.data = linear.weight.data.T.contiguous(), linear.bias.data
    assert share_right(DeltaLinear(conv, a, b, 2.0)(x), exact) > 0.999


def test_a_large_weight_is_never_whole_in_fp32():
    class Largest(TorchFunctionMode):
        elements = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                self.elements = max(self.elements, result.numel())
            return result

    linear, a, b, x, exact = drawn(1024, 3500)
    with Largest() as largest:
        found = DeltaLinear(linear, a, b, 2.0)(x)
    assert 0 < largest.elements < linear.weight.numel() / 3
    assert share_right(found, exact) > 0.999


def test_each_group_has_its_own_pair(tmp_path):
    grouped = DeepseekV4GroupedLinear(32, 3 * 16, 3).bfloat16()
    a, b = torch.randn(3, 4, 32) * 0.1, torch.randn(3, 16, 4) * 0.1
    x = torch.randn(2, 30, 3, 32).bfloat16()
    blocks = grouped.weight.detach().double().view(3, 16, 32) + 2 * b.double() @ a.double()
    exact = (x.double().flatten(2) @ torch.block_diag(*blocks).T).view(2, 30, 3, 16)
    save(tmp_path, {"o_a.lora_A.weight": a, "o_a.lora_B.weight": b})
    edit_config(tmp_path, target_modules=["o_a"], modules_to_save=None)
    assert "no peft arithmetic" in refusal(chain(o_a=grouped), tmp_path, arithmetic="peft")

    layer = install_adapter(model := chain(o_a=grouped), tmp_path).layers["o_a"]

    assert isinstance(layer, GroupedDeltaLinear)
    assert share_right(model(x), exact) > 0.999
    assert distance(layer(x, out=torch.empty(2, 30, 3, 16)), exact) < 1e-6


class QuantisedInput(nn.Linear):
    def forward(self, x):
        return super().forward(Fp8QuantDequant()(x))


def quantise_input(_, args):
    return Fp8QuantDequant()(args[0])


def hooked():
    (layer := nn.Linear(64, 48)).register_forward_pre_hook(quantise_input)
    return chain(layer=layer)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: chain(step=Fp8QuantDequant(), layer=nn.Linear(64, 48)), "Fp8QuantDequant at step"),
        (lambda: chain(layer=QuantisedInput(64, 48)), "QuantisedInput at layer"),
        (hooked, "hook quantise_input at layer"),
    ],
)
def test_the_bases_own_quantiser_stays_and_is_named(build, named, tmp_path):
    model, x = build(), torch.randn(40, 64).bfloat16()
    trained = adapt(model, tmp_path, target_modules=["layer"]).base_model.model.layer
    weight = model.layer.weight.double() + trained.get_delta_weight("default").double()

    installed = install_adapter(model, tmp_path, base_steps=["FP8 KV cache"])

    with_step, without = (
        v.double() @ weight.T + model.layer.bias for v in (quantise_input(0, [x]), x)
    )
    assert share_right(model(x), with_step) > 0.999
    assert share_right(model(x), without) < 0.5
    assert installed.arithmetic.endswith(f"keeps the base's {named}, FP8 KV cache")
