"""The short causal conv with SiLU: ours, fla's, PyTorch's, and the causal-conv1d package's."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from itertools import accumulate

import torch
from attrs import frozen
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, ParityCases, Variant, each_backend, present, with_triton
from harness.gates.engine.report import Report
from harness.gates.kernels import split_conv
from harness.gates.parity import check_parity
from harness.kernels import backends, references

_OUTPUTS = ("output", "final_state")
_AXES = {
    "x": "btc",
    "output": "btc",
    "weight": "c.",
    "bias": "c",
    "initial_state": "bc.",
    "final_state": "bc.",
}


@frozen
class _Case:
    lengths: tuple[int, ...]
    rows: int = 1
    bias: bool = True
    state: bool = False
    through_state: bool = False
    """Whether a gradient arrives at the final state too."""
    layout: Layout = "dense"


_CASES = {
    "packed": _Case((2, 66, 1, 20)),
    "initial-state": _Case((70,), rows=2, state=True),
    "state-gradient": _Case((70,), state=True, through_state=True),
    "initial-state-under-window": _Case((2,), rows=2, state=True),
    "state-gradient-under-window": _Case((2,), state=True, through_state=True),
    "length-1": _Case((1,), rows=2),
    "under-window": _Case((2,), rows=2),
    "under-chunk": _Case((37,), rows=2, bias=False),
    "on-boundary": _Case((64,)),
    "past-boundary": _Case((130,), bias=False),
    "non-contiguous": _Case((70,), rows=2, layout="sliced"),
    "non-contiguous-transposed": _Case((70,), layout="transposed"),
}


def _variants(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    package = ["causal-conv1d"] if device == "cuda" and find_spec("causal_conv1d") else []
    return each_backend(device, [*wanted, *package]) + with_triton(device, wanted)


def _cases(variant: Variant) -> ParityCases:
    if variant.backend == "fused":
        return split_conv.cases()
    return {
        name: partial(_check, case)
        for name, case in _CASES.items()
        if variant.backend == "fla" or (len(case.lengths) == 1 and not case.state)
    }


def _draw(case: _Case, variant: Variant) -> dict[str, Tensor]:
    shapes, put = variant.bench.shapes, variant.put
    window = (shapes.conv_channels, shapes.linear_conv_kernel_dim)
    x = put(torch.randn(case.rows, sum(case.lengths), shapes.conv_channels))
    inputs = {"x": relayout(x, case.layout), "weight": put(0.5 * torch.randn(window))}
    if case.bias:
        inputs["bias"] = put(0.5 * torch.randn(shapes.conv_channels))
    if case.state:
        inputs["initial_state"] = put(torch.randn(case.rows, *window))
    if len(case.lengths) > 1:
        bounds = list(accumulate(case.lengths, initial=0))
        inputs["cu_seqlens"] = torch.tensor(bounds, device=variant.device)
    return inputs


def _check(case: _Case, variant: Variant) -> Report:
    functions = [backends.conv(variant.backend, variant.device), references.causal_conv]
    kernel, reference = functions if case.through_state else map(_with_state_detached, functions)
    inputs = _draw(case, variant)
    return check_parity(
        kernel,
        reference,
        inputs,
        axes=present(_AXES, inputs, _OUTPUTS if case.state else _OUTPUTS[:1]),
        outputs=_OUTPUTS,
        gradient_layouts=[case.layout],
    )


def _with_state_detached(function: Function) -> Function:
    def run(**inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        output, state = function(**inputs)
        return output, None if state is None else state.detach()

    return run


def _workload(variant: Variant) -> Workload:
    if variant.backend == "fused":
        return split_conv.workload(variant)
    case = _Case((1000 if variant.device == "cuda" else 70,), rows=2)
    return Workload(backends.conv(variant.backend, variant.device), _draw(case, variant), _OUTPUTS)


GATE = Gate(
    "conv",
    _variants,
    parity=_cases,
    repeat=lambda _: {"past-boundary": _workload},
    triton={"fla": backends.LAUNCH_EVIDENCE["conv"], "fused": backends.FUSED_EVIDENCE["conv"]},
    # Only training that backpropagates from one piece of a row into the piece before meets these.
    advisory=tuple(name for name, case in _CASES.items() if case.through_state),
)
