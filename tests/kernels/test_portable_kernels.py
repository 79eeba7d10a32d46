"""The portable back ends: their stored bits, their operators, and the Triton kernels of a GPU."""

import hashlib
import math
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import silu
from torch.utils._python_dispatch import TorchDispatchMode

from harness.gates.engine.workers import fresh_processes
from harness.identity.weights import tensor_bytes
from harness.kernels import attention, backends
from harness.kernels.launch import interpreter
from harness.kernels.launch.launches import pinned_launches
from harness.kernels.portable import VERSION, fused, mode, sums
from harness.kernels.portable.lora import adapted_linear
from harness.kernels.portable.mode import portable_arithmetic

RULE = backends.gdn("portable", "cpu")


def rule(q, k, v, g, beta, *state, **options):
    return RULE(q, k, v, -(g * g), beta.sigmoid(), *state, **options)


def lora(x, a, b, dropped=None):
    weight, bias = torch.randn(len(b), x.shape[-1]), torch.randn(len(b))
    return adapted_linear(x, weight, a, b, 1.7, bias, dropped)


def streams(length):
    return [(1, length, 1, 20)] * 2 + [(1, length, 2, 12)] + [(1, length, 2)] * 2


KERNELS = {
    "gdn": (rule, *streams(40), (1, 2, 20, 12)),
    "gdn-in-training": (lambda *x: rule(*x, output_final_state=False), *streams(70)),
    "gdn-in-one-chunk": (lambda *x: rule(*x, output_final_state=False), *streams(5)),
    "conv": (backends.conv("portable", "cpu"), (2, 9, 130), (130, 4), (130,)),
    "attention": (attention.attention("portable"), (1, 2, 9, 8), (1, 1, 9, 8), (1, 1, 9, 8)),
    "lora": (lora, (2, 9, 140), (3, 140), (20, 3)),
    "lora-with-dropout": (lora, (2, 9, 40), (3, 40), (20, 3), (2, 9, 40)),
    "wide-product": (lambda a, b: a @ b.T, (130, 129), (131, 129)),
    "deep-product": (torch.mm, (1, 8200), (8200, 2)),
    "sums": (lambda x: (x.sum(0), x.mean(1, keepdim=True), x.mT.sum(-2)), (3, 5, 7)),
}


def results(name):
    function, *shapes = KERNELS[name]
    torch.manual_seed(0)
    with portable_arithmetic():
        inputs = [torch.randn(shape).requires_grad_() for shape in shapes]
        found = function(*inputs)
        outputs = [y for y in (found if isinstance(found, tuple) else [found]) if y is not None]
        return [*outputs, *torch.autograd.grad(outputs, inputs, [y.detach() for y in outputs])]


def at_the_edges():
    odd = [-math.inf, -200, -87.9, -0.0, 0, 1e-42, 1e-30, 0.35, 88.5, 3e38, math.inf, math.nan]
    x = torch.tensor(odd, requires_grad=True)
    with portable_arithmetic():
        pairs = torch.stack([x[:, None].expand(-1, len(x)), x.expand(len(x), -1)], -1).flatten(0, 1)
        found = [x.exp(), x.sigmoid(), silu(x), *torch.autograd.grad(silu(x), x, x.detach())]
        found += [pairs.sum(1), pairs @ torch.ones(2, 1)]
    found.append(sums.operand(pairs.detach(), -1))
    return [y.detach().nan_to_num(7, math.inf, -math.inf) for y in found]  # NaN's bits are free


def digest(tensors):
    content = b"".join(bytes(tensor_bytes(y.detach().cpu())) for y in tensors)
    return hashlib.sha256(content).hexdigest()[:16]


def digests():
    return {name: digest(results(name)) for name in KERNELS} | {"edges": digest(at_the_edges())}


def digests_in_triton():
    interpreter.prepare_interpreter()
    with patch.object(fused, "takes", lambda x: x.numel() > 0), pinned_launches() as launches:
        return digests(), set(launches.counts)


def test_the_bits_of_this_version_never_change():
    found = digest(y for name in KERNELS for y in results(name))
    assert {VERSION: found} == {2: "4ba3a3a03fd53262"}


@pytest.mark.slow
def test_the_triton_kernels_give_the_bits_of_pytorchs_operators():
    with fresh_processes(1, "1", interpreter.ENVIRONMENT) as pool:
        found, launched = pool.submit(digests_in_triton).result()
    assert found == digests()
    kinds = ("grid", "product", "inverse", "window", "pointwise")
    assert launched == {f"portable_{kind}" for kind in kinds}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_bits_of_its_host():
    with torch.device("cuda"):
        found = digests()
    assert found == digests()


def test_the_triton_kernels_read_nothing_past_a_tensor_of_another_shape():
    with (
        patch.object(fused, "takes", lambda x: x.shape == (3, 6)),
        pytest.raises(RuntimeError, match="cannot be multiplied"),
    ):
        sums.product(torch.ones(3, 8), torch.ones(5, 6))


def test_the_lora_layer_refuses_float64_which_it_would_not_round():
    x, weight, a, b = (torch.ones(2, 2) for _ in range(4))
    with pytest.raises(mode.NotPortable, match="float64"):
        adapted_linear(x, weight.double(), a, b, 1.0)


def test_a_dropped_input_without_a_gradient_adds_nothing_to_that_of_x():
    x, ones = torch.ones(1, 2, requires_grad=True), torch.ones(2, 2)
    adapted_linear(x, ones, ones, ones, 1.0, dropped=ones[:1]).sum().backward()
    assert x.grad.tolist() == [[2, 2]]


def test_the_size_of_a_weights_blocks_moves_no_bit():
    with portable_arithmetic():
        a, b = torch.randn(3, 40), torch.randn(40, 700)
    whole = sums.product(a, b)
    with patch.dict(sums._BLOCK_ELEMENTS, cpu=1):
        assert sums.product(a, b).equal(whole)


class Inexact(TorchDispatchMode):
    """Below the list, it names each operator that IEEE 754 does not fix."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name, _, is_exact = mode._describe(op)
        if is_exact or not (
            torch.is_tensor(result) and result.is_floating_point() and result.numel()
        ):
            return result
        once = name in ("add", "sub", "mul", "clamp", "amax") and "alpha" not in (kwargs or {})
        by_a_tensor = name == "div" and isinstance(args[1], torch.Tensor)
        wide = name in ("mm", "bmm", "matmul", "sum", "sqrt") and args[0].dtype == torch.float64
        if not (once or by_a_tensor or wide or name in ("rsub", "to")):
            self.found.add(name)
        return result


def inexact_operators(name):
    """With the list's own mode left out while a kernel runs, and this one left in."""
    with (
        Inexact() as spy,
        patch.object(torch._C, "_DisableTorchDispatch", without_the_list),
    ):
        results(name)
    return spy.found


def without_the_list():
    popped = torch.utils._python_dispatch._pop_mode_temporarily
    return popped() if mode.is_portable() else nullcontext()


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_that_runs_as_one_operator_uses_only_fixed_operations(name):
    assert inexact_operators(name) == set()


def test_one_that_used_torchs_own_exponential_would_be_seen():
    with patch("harness.kernels.portable.delta_rule.exp", torch.exp):
        assert inexact_operators("gdn") == {"exp"}
