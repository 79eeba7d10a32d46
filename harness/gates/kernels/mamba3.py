"""Mamba-3 MIMO: our chunked kernel against our recurrence."""

from functools import partial

import torch
from attrs import evolve, frozen
from torch import Tensor

from harness.gates.engine.execution import Layout, Workload, relayout
from harness.gates.engine.gate import Gate, Variant, present
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import mamba3, references

_AXES = (
    dict.fromkeys(("q", "k"), "bt.h.")
    | dict.fromkeys(("v", "z", "angles", "output"), "bth.")
    | dict.fromkeys(("q_bias", "k_bias", "mimo_v", "mimo_o", "mimo_z"), "h..")
    | dict.fromkeys(("adt", "dt", "trap"), "bht")
    | {"D": "h"}
)


@frozen
class Case:
    length: int
    heads: int = 4
    groups: int = 2
    value_size: int = 16
    state_size: int = 32
    ranks: int = 2
    chunk: int = 16
    rows: int = 2
    decay: float = 1.0
    gated: bool = True
    layout: Layout = "dense"


LARGE = Case(512, 16, 1, 64, 128, 4, 16, rows=1)
GROUPED = Case(256, 8, 2, 32, 64, 2, 32, rows=1)
_REPEATED = {"large": LARGE, "grouped-heads": GROUPED}
_CASES = {
    "large": evolve(LARGE, length=150),  # the recurrence keeps a state for each step
    "grouped-heads": GROUPED,
    "length-1": Case(1),
    "under-chunk": Case(11),
    "on-boundary": Case(32),
    "past-boundary": Case(33),
    "no-gate-or-skip": Case(40, gated=False),
    "non-contiguous": Case(40, layout="sliced"),
    "non-contiguous-transposed": Case(40, layout="transposed"),
    "strong-decay": Case(40, decay=30.0),
    "weak-decay": Case(100, decay=0.001),
}


def draw(case: Case, variant: Variant) -> dict[str, Tensor]:
    def normal(*shape: int, wide: bool = False) -> Tensor:
        return variant.put(torch.randn(shape), wide=wide)

    steps, heads, ranks = (case.rows, case.length), case.heads, case.ranks
    dt = 0.01 + 0.2 * torch.rand(case.rows, heads, case.length)
    inputs = {
        "q": normal(*steps, ranks, case.groups, case.state_size),
        "k": normal(*steps, ranks, case.groups, case.state_size),
        "v": normal(*steps, heads, case.value_size),
        "q_bias": normal(heads, ranks, case.state_size, wide=True),
        "k_bias": normal(heads, ranks, case.state_size, wide=True),
        "mimo_v": normal(heads, ranks, case.value_size, wide=True),
        "mimo_o": normal(heads, ranks, case.value_size, wide=True),
        "angles": normal(*steps, heads, case.state_size // 2, wide=True),
        "adt": variant.put(-case.decay * dt * torch.rand_like(dt), wide=True),
        "dt": variant.put(dt, wide=True),
        "trap": normal(*dt.shape),
    }
    if case.gated:
        inputs["z"] = normal(*steps, heads, case.value_size)
        inputs["mimo_z"] = normal(heads, ranks, case.value_size, wide=True)
        inputs["D"] = normal(heads, wide=True)
    return {name: relayout(tensor, case.layout) for name, tensor in inputs.items()}


def _check(case: Case, variant: Variant) -> Report:
    inputs = draw(case, variant)
    return check_parity(
        partial(mamba3.forward, chunk_size=case.chunk),
        references.mamba3,
        inputs,
        axes=present(_AXES, inputs, ["output"]),
        chunk=case.chunk,
        gradient_layouts=[case.layout],
        # One step has no state to decay, and turns its query and its key alike.
        zero=("dadt", "dangles") if case.length == 1 else (),
    )


def _workload(case: Case, variant: Variant) -> Workload:
    return Workload(partial(mamba3.forward, chunk_size=case.chunk), draw(case, variant))


GATE = Gate(
    "mamba3",
    lambda _device, _wanted: [("torch", "fp32"), ("torch", "bf16")],
    parity=lambda _: {name: partial(_check, case) for name, case in _CASES.items()},
    repeat=lambda _: {name: partial(_workload, case) for name, case in _REPEATED.items()},
)
