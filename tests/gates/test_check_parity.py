import pytest
import torch

import harness
from benchmarks.faults.planting import read_as_contiguous, scaled, with_gradient
from harness.errors import UsageError


def reference(x, weight):
    return x * weight / (1 + (-x).exp())


def kernel(x, weight):
    return torch.nn.functional.silu(x) * weight


def inputs(dtype=torch.float32):
    torch.manual_seed(0)
    return {"x": torch.randn(2, 200, 4, 32).to(dtype), "weight": torch.randn(32).to(dtype)}


def failures(function, against=reference, given=None, **options):
    with pytest.raises(harness.GateFailed) as raised:
        harness.check_parity(function, against, given or inputs(), **options)
    return raised.value.report.failures


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_right_kernel_passes_and_a_wrong_one_fails_in_each_type(dtype):
    report = harness.check_parity(kernel, reference, inputs(dtype))
    assert {figure.tensor for figure in report.figures} == {"output", "dx", "dweight"}
    wrong = failures(lambda x, weight: kernel(x, weight) * 1.05, given=inputs(dtype))
    assert "output" in {figure.tensor for figure in wrong}


def test_one_bad_tile_is_found_and_placed():
    def spoil(gradient):
        gradient = gradient.clone()
        gradient[1, 130, 2] *= 1.001
        return gradient

    figure, *_ = failures(
        lambda x, weight: kernel(with_gradient(x, spoil), weight), axes={"x": "bth."}
    )
    assert (figure.tensor, figure.where) == ("dx", {"row": 1, "chunk": 2, "head": 2})


def test_a_backward_that_assumes_strides_is_caught_by_default():
    def assuming(x, weight):
        return with_gradient(kernel(x, weight), read_as_contiguous)

    harness.check_parity(assuming, reference, inputs(), gradient_layouts=["dense"])
    assert all("non-contiguous" in figure.detail for figure in failures(assuming))


def test_the_kernel_gets_the_strides_that_were_given_and_cannot_change_the_inputs():
    given = inputs() | {"x": inputs()["x"][:, ::2]}
    strides, before = [], given["x"].clone()

    def overwriting(x, weight):
        strides.append(x.stride())
        result = kernel(x, weight)
        x.zero_()
        return result

    harness.check_parity(overwriting, reference, given, backward=False)
    assert strides == [given["x"].stride()]
    assert torch.equal(given["x"], before)


@pytest.mark.parametrize(
    ("function", "against", "problem"),
    [
        (lambda x, weight: kernel(x, weight.detach()), reference, "the kernel gives none"),
        (lambda x, weight: kernel(x, weight).detach(), reference, "the kernel gives none"),
        (lambda x, weight: kernel(x, weight)[:1], reference, "shape"),
        (lambda x, weight: 0 * x * weight, lambda x, weight: x * weight * 0, "all zero"),
        (lambda x, weight: x * weight / 0, lambda x, weight: x * weight / 0, "not finite"),
        (
            lambda x, weight: kernel(x, weight).detach(),
            lambda x, weight: reference(x, weight).detach(),
            "the reference gives none",
        ),
    ],
)
def test_a_comparison_that_proves_nothing_fails(function, against, problem):
    assert any(problem in figure.detail for figure in failures(function, against))


def test_no_output_is_no_pass():
    with pytest.raises(harness.GateFailed, match="nothing was compared"):
        harness.check_parity(lambda **_: None, lambda **_: None, inputs(), backward=False)


def test_a_tensor_cannot_be_declared_zero_to_get_it_through():
    assert "declared zero" in failures(kernel, zero=["dweight"])[0].detail
    lacking = failures(lambda x, weight: kernel(x, weight.detach()), zero=["dweight"])
    assert lacking[0].tensor == "dweight"


def test_a_bad_baseline_cannot_raise_the_bound_past_the_ceiling():
    def off(factor):
        return lambda x, weight: scaled(factor)(kernel(x, weight))

    assert failures(off(1.001), baseline=off(2.0))[0].bound == 5e-4


def test_fresh_memory_is_nan_for_the_kernel_and_the_setting_is_put_back():
    before = torch.get_deterministic_debug_mode()
    [figure] = failures(lambda x, weight: kernel(x, weight) + 0 * torch.empty(1), backward=False)
    assert figure.value == torch.inf
    assert torch.get_deterministic_debug_mode() == before


def test_a_misspelt_tensor_name_is_an_error():
    with pytest.raises(UsageError, match="wieght"):
        harness.check_parity(kernel, reference, inputs(), axes={"wieght": "c"})


def test_a_kernel_is_not_its_own_reference():
    with pytest.raises(UsageError, match="its own reference"):
        harness.check_parity(kernel, kernel, inputs())
