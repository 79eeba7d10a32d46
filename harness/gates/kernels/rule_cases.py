"""The hard cases of the gated delta rule, which GDN and KDA share."""

from itertools import accumulate

import torch
from attrs import evolve, frozen
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, relayout
from harness.gates.engine.gate import Variant, present
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import references

OUTPUTS = ("output", "final_state")


@frozen
class Heads:
    keys: int
    values: int
    key_size: int
    value_size: int

    @classmethod
    def of_model(cls, variant: Variant) -> "Heads":
        shapes = variant.bench.shapes
        return cls(
            shapes.linear_num_key_heads,
            shapes.linear_num_value_heads,
            shapes.linear_key_head_dim,
            shapes.linear_value_head_dim,
        )

    def grouped(self) -> "Heads":
        """It takes two groups, of two value heads or more, to show a head in the wrong one."""
        keys = max(self.keys, 2)
        return evolve(self, keys=keys, values=keys * max(self.values // self.keys, 2))


@frozen
class Case:
    lengths: tuple[int, ...]
    """Several lengths are packed into one row."""
    rows: int = 1
    decay: float = 0.1
    """The log decay of a step is drawn from 0 down to minus this."""
    state: bool = False
    grouped: bool = False
    inputs: Layout = "dense"
    gradients: Layout = "dense"
    gate_in_kernel: bool = False


# Those that compile kernels of their own come first, so that they start first.
CASES = {
    "packed": Case((3, 66, 20), state=True),
    "initial-state": Case((70,), decay=0.02, state=True),
    "past-boundary": Case((65,)),
    "length-1": Case((1,), state=True),
    "under-chunk": Case((37,), rows=2),
    "on-boundary": Case((64,)),
    "grouped-heads": Case((19,), grouped=True),
    "non-contiguous": Case((21,), inputs="sliced", gradients="transposed"),
    "non-contiguous-transposed": Case((21,), inputs="transposed", gradients="sliced"),
    "strong-decay": Case((70,), decay=6.0),
    "weak-decay": Case((150,), decay=0.001),
}


def repeated_case(variant: Variant) -> Case:
    """On a GPU, long enough to fill it: that is where races show."""
    return (
        Case((1000,), rows=2, state=True) if variant.device == "cuda" else Case((65,), state=True)
    )


def draw(
    case: Case, variant: Variant, heads: Heads | None = None, *, by_channel: bool = False
) -> dict[str, Tensor]:
    heads = heads or Heads.of_model(variant)
    heads = heads.grouped() if case.grouped else heads
    steps, put = (case.rows, sum(case.lengths)), variant.put
    decays = (*steps, heads.values, *([heads.key_size] if by_channel else []))
    inputs = {
        "q": put(torch.randn(*steps, heads.keys, heads.key_size)),
        # Keys that lean one way interfere, as real ones do; independent ones are near orthogonal.
        "k": put(torch.randn(*steps, heads.keys, heads.key_size) + 0.5),
        "v": put(torch.randn(*steps, heads.values, heads.value_size)),
        "g": put(-case.decay * torch.rand(decays), wide=True),
        "beta": put(torch.randn(*steps, heads.values).sigmoid()),
    }
    if case.gate_in_kernel:
        inputs["g"] = put(torch.randn(decays))
        inputs["A_log"] = put(torch.rand(heads.values) - 1, wide=True)
        inputs["dt_bias"] = put(torch.randn(heads.values * heads.key_size) - 2, wide=True)
    if case.state:
        sequences = case.rows * len(case.lengths)
        state = torch.randn(sequences, heads.values, heads.key_size, heads.value_size)
        inputs["initial_state"] = put(0.5 * state, wide=True)
    inputs = {name: relayout(tensor, case.inputs) for name, tensor in inputs.items()}
    if len(case.lengths) > 1:
        bounds = list(accumulate(case.lengths, initial=0))
        inputs["cu_seqlens"] = torch.tensor(bounds, device=variant.device)
    return inputs


def check_rule(
    kernel: Function,
    baseline: Function | None,
    case: Case,
    inputs: dict[str, Tensor],
    *,
    with_state: bool = True,
) -> Report:
    axes = dict.fromkeys(("q", "k", "v", "output"), "bth.") | {
        "g": "bth."[: inputs["g"].ndim],
        "beta": "bth",
        "initial_state": "bh..",
        "final_state": "bh..",
        "A_log": "h",
        "dt_bias": "c",
    }
    outputs, reference = OUTPUTS[: 1 + with_state], references.delta_rule
    return check_parity(
        kernel,
        reference if with_state else lambda **given: reference(**given)[0],
        inputs,
        baseline=baseline,
        axes=present(axes, inputs, outputs),
        outputs=outputs,
        gradient_layouts=[case.gradients],
    )
