import pytest
import torch

import harness
from benchmarks.mamba3_speed import saved_bytes
from harness.config import Runtime
from harness.gates.engine.gate import Bench, Variant
from harness.gates.kernels.mamba3 import Case, draw
from harness.kernels import references
from harness.models.families.qwen3_5 import QWEN_SHAPES


def inputs_for(length, precision="fp64"):
    torch.manual_seed(length)
    variant = Variant(Bench(Runtime(), QWEN_SHAPES["qwen3.5-9b"]), "torch", precision)
    return draw(Case(length, value_size=4, state_size=6), variant)


@pytest.mark.parametrize(("length", "chunk"), [(2, 16), (7, 1), (16, 16), (17, 16), (23, 5)])
def test_any_length_and_chunk_give_the_recurrence_in_float64(length, chunk):
    def chunked(**inputs):
        return harness.kernels.mamba3.forward(**inputs, chunk_size=chunk)

    report = harness.check_parity(chunked, references.mamba3, inputs_for(length))
    assert report.tensors == 1 + 14
    assert report.worst.bound == 1e-10


def test_the_recurrence_gives_two_steps_as_worked_by_hand():
    def full(value, *shape):
        return torch.full(shape, value, dtype=torch.float64)

    along_first = torch.tensor([1.0, 0.0]).double().expand(1, 2, 1, 1, 2)
    inputs = {
        "q": along_first,
        "k": along_first,
        "v": torch.tensor([2.0, 3.0]).double().view(1, 2, 1, 1),
        "q_bias": full(0, 1, 1, 2),
        "k_bias": full(0, 1, 1, 2),
        "mimo_v": full(1, 1, 1, 1),
        "mimo_o": full(1, 1, 1, 1),
        "angles": full(1 / 3, 1, 2, 1, 1).atanh(),  # a sixth of a turn each step
        "adt": full(0.5, 1, 1, 2).log(),
        "dt": full(1, 1, 1, 2),
        "trap": full(0, 1, 1, 2),
    }
    # Step 1 is λ·2. Step 2 is decay·(λ·2 + (1 − λ)·2)·cos 60° + λ·3.
    assert references.mamba3(**inputs).flatten().tolist() == pytest.approx([1.0, 2.0])


def test_memory_is_linear_in_the_length():
    short, long = (saved_bytes(inputs_for(length, "fp32")) for length in (64, 1024))
    assert long < 16.5 * short


def test_a_long_row_keeps_its_angles_in_fp32():
    inputs = inputs_for(20_000, "fp32")
    exact = harness.kernels.mamba3.forward(**{name: x.double() for name, x in inputs.items()})
    error = (harness.kernels.mamba3.forward(**inputs) - exact)[:, -100:]
    assert error.norm() < 1e-5 * exact[:, -100:].norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mimo_z": None}, "both z and mimo_z"),
        ({"dt": torch.ones(2, 5, 4)}, r"dt must have the shape \(2, 4, 5\)"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"v": torch.ones(2, 5, 3, 4)}, "G must divide H"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(harness.HarnessError, match=message):
        harness.kernels.mamba3.forward(**inputs_for(5) | change)
