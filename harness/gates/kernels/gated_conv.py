"""LFM2's gated short conv: ours in PyTorch, and on fla's conv. Its weights are frozen."""

from functools import partial
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, Variant, each_backend
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import backends, references
from harness.kernels.packing import Packing


@frozen
class _Case:
    lengths: tuple[int, ...]
    rows: int = 1
    bias: bool = False
    layout: Layout = "dense"


_CASES = {
    "packed": _Case((2, 66, 1, 20)),
    "length-1": _Case((1,), rows=2),
    "under-window": _Case((2,), rows=2),
    "on-boundary": _Case((64,)),
    "past-boundary": _Case((70,), rows=2),
    "with-bias": _Case((9,), bias=True),
    "non-contiguous": _Case((9,), rows=2, layout="sliced"),
    "non-contiguous-transposed": _Case((9,), layout="transposed"),
}


def _prepare(case: _Case, variant: Variant) -> tuple[Function, dict[str, Any]]:
    shapes, put = variant.bench.shapes, variant.put
    x = put(torch.randn(case.rows, sum(case.lengths), 3 * shapes.hidden_size))
    inputs = {
        "x": relayout(x, case.layout).requires_grad_(),
        "weight": put(0.5 * torch.randn(shapes.hidden_size, shapes.linear_conv_kernel_dim)),
        "bias": put(0.5 * torch.randn(shapes.hidden_size)) if case.bias else None,
    }
    packing = Packing.of(case.lengths, variant.device) if len(case.lengths) > 1 else None
    return partial(backends.gated_conv(variant.backend, variant.device), packing=packing), inputs


def _check(case: _Case, variant: Variant) -> Report:
    def reference(x: Tensor, **weights: Tensor) -> Tensor:
        rows = x.split(case.lengths, dim=1)
        return torch.cat([references.gated_conv(row, **weights) for row in rows], dim=1)

    kernel, inputs = _prepare(case, variant)
    axes = dict.fromkeys(("x", "output"), "btc")
    return check_parity(kernel, reference, inputs, axes=axes, gradient_layouts=[case.layout])


def _workload(variant: Variant) -> Workload:
    return Workload(
        *_prepare(_Case((1000, 3, 700) if variant.device == "cuda" else (70, 3)), variant)
    )


GATE = Gate(
    "gated_conv",
    each_backend,
    parity=lambda _: {name: partial(_check, case) for name, case in _CASES.items()},
    repeat=lambda _: {"packed": _workload},
    triton={"fla": backends.LAUNCH_EVIDENCE["gated_conv"]},
    follows_plan=False,
)
