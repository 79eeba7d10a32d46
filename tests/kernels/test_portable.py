"""Portable arithmetic: that it is exact where it says so, near float64 elsewhere, and closed."""

import hashlib
import math
from fractions import Fraction

import pytest
import torch
from torch.nn import functional

from harness.errors import KernelDidNotRun
from harness.gates.engine.workers import fresh_processes
from harness.kernels.portable import VERSION, sums
from harness.kernels.portable.mode import NotPortable, portable_arithmetic
from harness.models.families.qwen3_5 import Qwen35
from harness.training.optimizer import Rates, learning_rate


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rounded(values, bits):
    """The grid as the docs define it, in fractions."""
    step = Fraction(2) ** (math.frexp(max(map(abs, values)))[1] - bits)
    return [round(Fraction(value) / step) * step for value in values]


@pytest.mark.parametrize(("depth", "bits"), [(1, 24), (33, 23), (512, 22), (513, 21), (8192, 20)])
def test_a_product_is_the_exact_one_of_its_rounded_operands(depth, bits):
    a, b = draw(2, depth) * torch.tensor([[1e-20], [1e9]]), draw(depth, 2, seed=1)
    a[1], b[:, 1] = a[1].abs().max(), 1.9999999  # the largest sum that there can be
    exact = [
        [float(sum(map(Fraction.__mul__, rounded(row, bits), rounded(column, bits))))]
        for row in a.tolist()
        for column in b.T.tolist()
    ]
    assert sums.product(a, b).equal(torch.tensor(exact).view(2, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x @ y.T,
        lambda x, y: (x * y).sum(1),
        lambda x, y: x.new_zeros(8, 1).index_add(1, torch.zeros(x.shape[1], dtype=int), x * y),
    ],
)
def test_the_order_of_terms_cannot_matter(function):
    x, y, order = draw(8, 999), draw(8, 999, seed=1), draw(999).argsort()
    assert not function(x, y).equal(function(x[:, order], y[:, order]))
    with portable_arithmetic():
        assert function(x, y).equal(function(x[:, order], y[:, order]))


@pytest.mark.parametrize(("depth", "outlier"), [(64, 1), (64, 1000), (20_000, 1)])
def test_an_outlier_costs_its_row_no_more_than_the_grid_says(depth, outlier):
    a, b = draw(4, depth), draw(depth, 4, seed=1)
    a[0, 0] *= outlier
    error = (sums.product(a, b) - a.double() @ b.double()).abs()
    scale = a.abs().amax(1, keepdim=True) * b.abs().amax(0) * depth**0.5
    assert (error < 2 * scale * 2.0 ** -sums.product_bits(depth)).all()


LABELS = torch.tensor([3, -100, 0, 49] * 10)
FUNCTIONS = {
    "exp": lambda x: (8 * x).exp(),
    "expm1": lambda x: (x / 2).expm1().detach(),
    "log": lambda x: x.abs().detach().log(),
    "log1p": lambda x: (x * x).log1p(),
    "rsqrt": lambda x: (x * x + 0.1).rsqrt(),
    "sqrt": lambda x: (x * x + 0.1).sqrt(),
    "sigmoid": lambda x: (4 * x).sigmoid(),
    "tanh": lambda x: x.tanh(),
    "sin": lambda x: (2**17 * x).sin(),
    "cos": lambda x: (2**17 * x).cos(),
    "pow": lambda x: 1e7 ** (x.detach() / 4),
    "silu": lambda x: functional.silu(4 * x),
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "softplus": lambda x: functional.softplus(8 * x),
    "softmax": lambda x: (4 * x).softmax(1),
    "logsumexp": lambda x: (32 * x).logsumexp(1).detach(),
    "cross_entropy": lambda x: functional.cross_entropy(x, LABELS, reduction="none"),
    "layer_norm": lambda x: functional.layer_norm(x, [50], x[0].detach(), x[1].detach()),
    "linear": lambda x: functional.linear(x, x[:7], x[0, :7]),
    "mean": lambda x: x.mean(0) / 3,
    "norm": lambda x: x.detach().norm(),
    "cumsum": lambda x: x.cumsum(1),
    "addcmul": lambda x: x.addcmul(x, x, value=0.3).sub(x, alpha=0.7),
    "clamp": lambda x: x.detach().clamp(-0.5, 1),
    "topk": lambda x: x.detach().topk(3).values,
}


def with_gradient(function, x):
    y = function(x := x.detach().requires_grad_())
    return [y.detach(), *(torch.autograd.grad(y, x, y.detach()) if y.requires_grad else ())]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operator_and_its_backward_are_near_float64s(name):
    x = draw(40, 50)
    with portable_arithmetic():
        found = with_gradient(FUNCTIONS[name], x)
    for ours, exact in zip(found, with_gradient(FUNCTIONS[name], x.double()), strict=True):
        size = exact.abs() if name in ("exp", "expm1", "pow") else exact.abs().max()
        assert ours.dtype == torch.float32
        assert ((ours - exact).abs() <= 2e-6 * size).all()


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "sqrt", "sigmoid", "tanh", "erf"])
def test_the_edges_are_torchs(name):
    x = torch.tensor([-math.inf, -200, -1, 0, 1e-42, 200, math.inf, math.nan])
    with portable_arithmetic():
        found = getattr(x, name)()
    torch.testing.assert_close(found, getattr(x, name)(), rtol=1e-6, atol=1e-7, equal_nan=True)


def test_infinite_terms_whole_numbers_and_odd_shapes_give_what_torch_gives():
    def edges():
        x = torch.tensor([[1, math.inf], [-math.inf, -math.inf]])
        order = torch.tensor([1, 0, 1]).sort(stable=True)
        shapes = (
            x[0, 0].cumsum(0),
            x[:, :0].softmax(1),
            x[:0].log_softmax(1),
            x.index_put([torch.tensor([1, 1])], x[0]),
        )
        return x.sum(1), x.logsumexp(1), torch.nn.Dropout(1.0)(torch.ones(2)), *order, *shapes

    with portable_arithmetic():
        found = edges()
    torch.testing.assert_close(found, edges())


def test_a_layer_with_a_bias_has_the_same_bits_at_any_strides():
    x, weight, bias = (draw(*shape).bfloat16() for shape in ((4, 5, 16), (16, 16), (16,)))
    with portable_arithmetic():
        found = [functional.linear(y, weight, bias) for y in (x, x.mT.contiguous().mT)]
    assert torch.equal(*found)


def test_bf16_is_computed_in_fp32_and_rounded_once():
    x = draw(40, 50).bfloat16()
    with portable_arithmetic():
        for function in (functional.silu, lambda x: x @ x.T, lambda x: x + 0.1, torch.sum):
            assert function(x).equal(function(x.float()).bfloat16())
        assert (x * x.float()).dtype == x.softmax(1, dtype=torch.float32).dtype == torch.float32


def test_draws_follow_the_seed_and_have_their_moments():
    with torch.random.fork_rng(()), portable_arithmetic():
        torch.manual_seed(1)
        normal, uniform = torch.randn(100_000), torch.empty(100_000).uniform_(-1, 3)
        kept = torch.nn.Dropout(0.25)(torch.ones(100_000))
        torch.manual_seed(1)
        assert torch.randn(100_000).equal(normal)
        assert not torch.randn(100_000).equal(normal)
    found = [normal.mean(), normal.std(), uniform.mean(), uniform.var(), kept.mean(), kept.max()]
    assert found == pytest.approx([0, 1, 1, 4 / 3, 1, 4 / 3], abs=0.015)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (torch.atan, "aten.atan.default"),
        (lambda x: x.lerp(x, 0.3), "aten.lerp"),
        (lambda x: x**1.7, "aten.pow.Tensor_Scalar with these arguments"),
        (lambda x: x.double().exp(), "aten.exp.default in float64"),
        (lambda x: torch.exp(x.detach(), out=torch.empty(3, 3)), "aten.exp.out"),
        (lambda x: x.round(decimals=1), "aten.round.decimals"),
        (lambda x: torch.arange(0, 1, 0.1), "aten.arange"),
        (lambda x: torch.arange(300, dtype=torch.bfloat16), "aten.arange"),
        (lambda x: torch.arange(3).sin(), "aten.sin.default on integers"),
        (lambda x: (x > 0).cumsum(0, dtype=torch.float32), "aten.cumsum.default on integers"),
        (lambda x: x.detach().sum(dtype=torch.int64), "aten.sum.default with these arguments"),
        (lambda x: x.pow(x), "aten.pow.Tensor_Tensor with these arguments"),
        (lambda x: x.cfloat() * 2, "on complex numbers"),
        (lambda x: functional.cross_entropy(x, torch.tensor([0, 1, 2])), "aten.nll_loss_forward"),
        (lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3), "flash"),
        (lambda x: x.gather(0, torch.zeros(3, 3, dtype=int)).sum().backward(), "scatter_add"),
        (lambda x: x[[0, 0]].sum().backward(), "index_put"),
        (lambda x: x.index_put([torch.tensor([0, 0])], x[:2]), "index_put.* with these arguments"),
        (lambda x: torch._foreach_add_([x.detach()], [x.detach()]), "_foreach_add_.List with"),
    ],
)
def test_an_operator_that_is_not_listed_stops_the_run_by_name(function, words):
    x = draw(3, 3).requires_grad_()
    function(x)
    with portable_arithmetic(), pytest.raises(NotPortable, match=words):
        function(x)


def test_the_kernels_need_the_arithmetic_and_that_needs_subnormals():
    backends = Qwen35().backends("portable", "cpu", "fp32")
    with pytest.raises(KernelDidNotRun, match="outside portable"), Qwen35().bind(backends, "cpu"):
        pass
    with portable_arithmetic():  # starts torch's threads, which would keep the setting for good
        pass
    torch.set_flush_denormal(True)
    try:
        with pytest.raises(NotPortable, match="flushes subnormal"), portable_arithmetic():
            pass
    finally:
        torch.set_flush_denormal(False)


def digest_of_everything(threads):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    with portable_arithmetic():
        x = torch.randn(40, 50)
        tensors = [y for function in FUNCTIONS.values() for y in with_gradient(function, x)]
        tensors += [torch.nn.Dropout(0.1)(x), torch.rand(64, 9000) @ torch.randn(9000, 64)]
        rate = learning_rate(3, Rates("cosine", 0.1, 0, 10))
        optimizer = torch.optim.AdamW([x], lr=rate, weight_decay=0.0, fused=True)
        for gradient in torch.randn(3, 40, 50):
            x.grad = gradient
            optimizer.step()
    return hashlib.sha256(b"".join(y.numpy().tobytes() for y in [*tensors, x])).hexdigest()[:16]


@pytest.mark.slow
@pytest.mark.parametrize(("instructions", "threads"), [("default", 1), ("avx2", 2), (None, 1)])
def test_the_bits_of_this_version_never_change(instructions, threads):
    environment = {"ATEN_CPU_CAPABILITY": instructions} if instructions else {}
    with fresh_processes(1, "1", environment) as pool:
        assert {VERSION: pool.submit(digest_of_everything, threads).result()} == {
            2: "4a40a6a9da27cecc"
        }
