"""A lazy weight behaves as the plain one that it stands for, and holds only its four bits."""

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from harness.errors import HarnessError, UsageError
from harness.kernels import nf4, references
from harness.kernels.cpu_products import _Widening
from harness.kernels.lazy import LazyTensor, dense, held_bytes, lazy

SHAPE = (3, 8, 24)
VIEWS = [
    lambda w: w[2],
    lambda w: w[1, 3:6].T,
    lambda w: w.mT[1:, 5],
    lambda w: w.unbind()[1].expand(2, -1, -1),
    lambda w: w.chunk(2, dim=1)[1].reshape(-1, 6),
    lambda w: w[2].float()[1:].double(),
    lambda w: w[1].half().float(),
    lambda w: w[:, :0],
    lambda w: w[1].view(torch.int16),
    lambda w: torch.cat([w[2], w[0]]),
    lambda w: torch.stack([w, w], 1),
    lambda w: torch.cat([w, w], 2),
    lambda w: torch.cat([w.float(), w.float()]),
]


@pytest.fixture
def pair():
    torch.manual_seed(0)
    source = nf4.quantize(torch.randn(SHAPE).bfloat16())
    plain = references.dequantize_nf4(source.packed, source.scales).view(SHAPE).bfloat16()
    return lazy(source, SHAPE), plain


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS)
def test_views_and_casts_have_the_plain_values(pair, view, mode):
    with mode():
        found, expected = map(view, pair)
        assert found.dtype == expected.dtype
        assert dense(found).equal(expected)


def test_a_cast_inside_a_dispatch_mode_keeps_its_place_in_the_stack(pair):
    x = torch.randn(5, 24).bfloat16()
    with _Widening():
        found, expected = (linear(x, weight[2]) for weight in pair)
    assert found.equal(expected)


def test_autograd_saves_no_dequantised_weight(pair):
    saved, x = [], torch.randn(2, 5, 24, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found, expected = (linear(x, weight[1].float()).square().sum() for weight in pair)
    assert [type(t) for t in saved if t.shape == (24, 8)] == [LazyTensor, torch.Tensor]
    assert torch.autograd.grad(found, x)[0].equal(torch.autograd.grad(expected, x)[0])


def test_a_module_keeps_it_lazy_through_a_cast_and_a_move(pair):
    layer = nn.Linear(24, 8)
    layer.weight = nn.Parameter(pair[0][0], requires_grad=False)
    assert dense(layer.float().weight).equal(pair[1][0].float())
    assert held_bytes(layer.weight) == pair[1].numel() * (32 + 2) / 64
    assert layer.to("meta").weight.source.packed.is_meta


@pytest.mark.parametrize("write", [lambda w: w.zero_(), lambda w: torch.neg(w, out=w)])
def test_a_write_is_refused_and_not_lost(pair, write):
    with pytest.raises(HarnessError, match="is frozen"):
        write(pair[0][0])


def test_a_weight_that_is_not_finite_is_refused():
    with pytest.raises(UsageError, match="not finite"):
        nf4.quantize(torch.full((2, 64), torch.nan).bfloat16())


def test_no_ratio_of_bf16_values_is_so_near_a_tie_that_a_device_could_choose_another_code():
    codes, digits = torch.tensor(references.NF4_CODES).double(), torch.arange(128, 256).double()
    ties = ((codes[1:] + codes[:-1]) / 2).abs()
    ratios = torch.cat([(digits[:, None] / digits).flatten() / 2**power for power in range(7)])
    assert ((ratios[:, None] - ties) / ties).abs().min() > 9 * 2**-23
