import itertools
import threading

import pytest
import torch

import harness
from harness.errors import NotRun
from harness.gates.engine.execution import Workload
from harness.gates.repeat import bit_difference, repeat_in_process

INPUTS = {"x": torch.linspace(1, 2, 8)}


@pytest.mark.slow
def test_a_deterministic_closure_passes_here_and_in_a_fresh_process():
    weight = torch.randn(8)
    report = harness.check_repeat(lambda x: x * weight * torch.get_num_threads(), INPUTS)
    runs = {figure.detail for figure in report.figures}
    assert runs == {"repeat 1", "repeat 2", "repeat 3", "a fresh process"}
    assert {figure.tensor for figure in report.figures} == {"output", "dx"}


@pytest.mark.slow
def test_what_only_another_process_shows_is_caught():
    with pytest.raises(harness.GateFailed) as raised:
        harness.check_repeat(lambda x: x + hash("a set's order") % 2**20, INPUTS)
    [figure] = raised.value.report.failures
    assert (figure.tensor, figure.value) == ("output", 8)
    assert "a fresh process" in figure.detail


def test_a_function_that_cannot_travel_is_not_a_pass():
    lock = threading.Lock()
    with pytest.raises(NotRun, match="fresh process"):
        harness.check_repeat(lambda x: x * (not lock.locked()), INPUTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_difference_is_counted_in_elements_and_ulps(dtype):
    one = torch.tensor([1.0, -1.0, 0.0, 5.0], dtype=dtype)
    other = one.clone()
    other[1] = -1 - 3 * torch.finfo(dtype).eps
    other[2] = -0.0
    figure = bit_difference("y", one, other, "repeat 1")
    assert (figure.value, figure.detail) == (2, "of 4, by up to 3 ULP, in repeat 1")


def test_the_first_module_where_runs_part_is_named():
    calls = itertools.count()

    class Drifting(torch.nn.Module):
        def forward(self, x):
            return x + next(calls)

    model = torch.nn.Sequential(torch.nn.Tanh(), Drifting(), torch.nn.Tanh())
    _, figures = repeat_in_process(Workload(lambda x: model(x), INPUTS, backward=True))
    assert figures[0].detail == "in repeat 1, the runs first part at the output of 1"


def test_modules_that_give_the_same_bits_in_another_order_repeat():
    layers = [torch.nn.Tanh(), torch.nn.Sigmoid()]

    def in_turns(x):
        layers.reverse()
        return layers[0](x) + layers[1](x)

    _, figures = repeat_in_process(Workload(in_turns, INPUTS, backward=True))
    assert figures
    assert all(figure.passed for figure in figures)


def test_a_reused_buffer_does_not_hide_a_difference():
    buffer = torch.zeros(8)
    _, figures = repeat_in_process(Workload(lambda x: buffer.add_(x), INPUTS, backward=False))
    assert not any(figure.passed for figure in figures)


@pytest.mark.parametrize("factor", [0.0, torch.nan])
def test_zeros_and_nan_repeat_without_passing(factor):
    _, figures = repeat_in_process(Workload(lambda x: x * factor, INPUTS, backward=True))
    assert not figures[0].passed
