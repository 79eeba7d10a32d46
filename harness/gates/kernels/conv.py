"""The short causal conv with SiLU: ours, fla's, PyTorch's, and the causal-conv1d package's."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, ParityCases, Variant, each_backend, present, with_triton
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import backends, references
from harness.kernels.ops import conv_fused
from harness.kernels.packing import Packing

_OUTPUTS = ("output", "final_state")
_PARTS = ("q", "k", "v")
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
    wide_weight: bool = False
    widths: tuple[int, ...] = ()
    """Of the fused conv's parts, in place of the model's."""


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
# Our fused conv has a frozen weight and bias, and its output is split.
_split = partial(_Case, bias=False)
_SPLIT_CASES = {
    "packed": _split((2, 31, 1, 3, 30)),
    "length-1": _split((1,), rows=2),
    "under-window": _split((2,), rows=2),
    "on-boundary": _split((32,)),
    "past-boundary": _split((37,), rows=2),
    "non-contiguous": _split((9,), rows=2, layout="sliced"),
    "non-contiguous-transposed": _split((9,), layout="transposed"),
    "fp32-weight": _split((9,), wide_weight=True),
    "with-bias": _split((9, 3), bias=True),
    "narrow-parts": _split((9,), widths=(48, 48, 144)),
}


def _variants(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    package = ["causal-conv1d"] if device == "cuda" and find_spec("causal_conv1d") else []
    return each_backend(device, [*wanted, *package]) + with_triton(device, wanted)


def _cases(variant: Variant) -> ParityCases:
    if variant.backend == "fused":
        return {name: partial(_check_split, case) for name, case in _SPLIT_CASES.items()}
    return {
        name: partial(_check, case)
        for name, case in _CASES.items()
        if variant.backend == "fla" or (len(case.lengths) == 1 and not case.state)
    }


def _draw(case: _Case, variant: Variant) -> dict[str, Tensor]:
    shapes, put = variant.bench.shapes, variant.put
    channels = sum(case.widths) or shapes.conv_channels
    window = (channels, shapes.linear_conv_kernel_dim)
    x = relayout(put(torch.randn(case.rows, sum(case.lengths), channels)), case.layout)
    inputs = {"x": x, "weight": put(0.5 * torch.randn(window), wide=case.wide_weight)}
    if case.bias:
        inputs["bias"] = put(0.5 * torch.randn(channels))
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


def _draw_split(case: _Case, variant: Variant) -> dict[str, Any]:
    shapes, inputs = variant.bench.shapes, _draw(case, variant)
    keys = shapes.linear_num_key_heads * shapes.linear_key_head_dim
    inputs["x"].requires_grad_()
    parts = (
        (shapes.conv_channels,) if shapes.mamba else (keys, keys, shapes.conv_channels - 2 * keys)
    )
    return inputs | {"widths": case.widths or parts}


def _split_conv(
    x: Tensor, weight: Tensor, widths: list[int], cu_seqlens: Tensor | None = None, **bias: Tensor
) -> tuple[Tensor, ...]:
    packing = None if cu_seqlens is None else Packing.of(cu_seqlens.diff().tolist(), x.device)
    return conv_fused.split_conv(x, weight, widths, packing.positions if packing else None, **bias)


def _check_split(case: _Case, variant: Variant) -> Report:
    inputs = _draw_split(case, variant)
    parts = _PARTS[: len(inputs["widths"])]
    return check_parity(
        _split_conv,
        lambda widths, **given: references.causal_conv(**given)[0].split(widths, dim=-1),
        inputs,
        axes=dict.fromkeys(("x", *parts), "btc"),
        chunk=1,
        outputs=parts,
        gradient_layouts=[case.layout],
    )


def _workload(variant: Variant) -> Workload:
    if variant.backend == "fused":
        case = _split((1000, 3, 700) if variant.device == "cuda" else (30, 3))
        return Workload(_split_conv, _draw_split(case, variant), _PARTS)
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
