"""The interpreter gives the same bits whether or not it remembers its lowerings."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from harness.config import Runtime
from harness.gates.engine.gate import Bench
from harness.gates.engine.jobs import plan, run_once
from harness.gates.engine.workers import fresh_processes
from harness.gates.repeat import compare_bits
from harness.kernels.launch import interpreter, lowering
from harness.models.families.qwen3_5 import QWEN_SHAPES

pytest.importorskip("fla")
pytestmark = pytest.mark.slow

BENCH = Bench(Runtime(threads=1), QWEN_SHAPES["qwen3.5-0.8b"].for_device("cpu"))


def observe(remembers):
    jobs = plan("repeat", BENCH, ["gdn", "conv", "norm", "lora", "delta"], ["fla"])
    with nullcontext() if remembers else patch.object(interpreter, "remember_lowerings"):
        return [run_once(job).observation for job in jobs if job.is_triton]


def test_real_kernels_give_the_bits_of_the_plain_interpreter():
    with (
        fresh_processes(1, "1", interpreter.ENVIRONMENT) as one,
        fresh_processes(1, "1", interpreter.ENVIRONMENT) as other,
    ):
        tasks = one.submit(observe, False), other.submit(observe, True)
        pairs = list(zip(*(task.result() for task in tasks), strict=True))
    figures = [figure for plain, fast in pairs for figure in compare_bits(plain, fast, "")]
    assert len(figures) > 20
    assert [str(figure) for figure in figures if not figure.passed] == []


def look_alikes():
    """Each pair of operations has operands of the same types."""
    from tests.kernels.look_alikes import kernel

    interpreter.prepare_interpreter()
    x, y, out = torch.tensor([2.0, 3.0]), torch.tensor([5.0, 7.0]), torch.zeros(4, 2)
    real = lowering._Lowering.replay
    with patch.object(lowering._Lowering, "replay", autospec=True, side_effect=real) as replay:
        kernel[1,](x, y, out)
    return out.tolist(), replay.call_count > 0


def test_an_operation_is_not_taken_for_one_that_looks_like_it():
    with fresh_processes(1, "1", interpreter.ENVIRONMENT) as pool:
        values, replayed = pool.submit(look_alikes).result()
    assert (values, replayed) == ([[4, 9], [10, 21], [4, 6], [-4, -6]], True)
