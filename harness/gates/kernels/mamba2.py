"""Mamba-2's SSD scan and its gated norm: ours in PyTorch, and fla's. Their weights are frozen."""

from functools import partial
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, Variant, each_backend, present
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import mamba2, references
from harness.kernels.backends import LAUNCH_EVIDENCE
from harness.kernels.packing import Packing
from harness.models.shapes import Mamba

_OUTPUTS, _EPSILON = ("output", "final_state"), 1e-5
_AXES = dict.fromkeys(("x", "B", "C", "output"), "bth.") | {"dt": "bth", "final_state": "bh.."}


@frozen
class _Scan:
    lengths: tuple[int, ...]
    """Several lengths are packed into one row."""
    rows: int = 1
    decay: float = 1.0
    """`A` is drawn down to minus this, and a step up to 0.2."""
    grouped: bool = False
    layout: Layout = "dense"


_SCANS = {
    "packed": _Scan((3, 66, 1, 20)),
    "past-boundary": _Scan((65,)),
    "length-1": _Scan((1,), rows=2),
    "under-chunk": _Scan((37,), rows=2),
    "on-boundary": _Scan((64,)),
    "grouped-heads": _Scan((40,), grouped=True),
    "non-contiguous": _Scan((40,), layout="sliced"),
    "non-contiguous-transposed": _Scan((40,), layout="transposed"),
    "strong-decay": _Scan((70,), decay=30.0),
    "weak-decay": _Scan((150,), decay=0.01),
}


def _sizes(variant: Variant) -> Mamba:
    return variant.bench.shapes.mamba or Mamba().for_device(variant.device)


def _draw_scan(case: _Scan, variant: Variant) -> dict[str, Tensor]:
    sizes, put = _sizes(variant), variant.put
    if case.grouped and sizes.groups == 1:  # it takes two to show a head in the wrong one
        sizes = evolve(sizes, groups=2, heads=max(4, sizes.heads // 2 * 2))
    steps = (case.rows, sum(case.lengths))
    moving = {
        "x": put(torch.randn(*steps, sizes.heads, sizes.head_dim)),
        "dt": put(0.01 + 0.2 * torch.rand(*steps, sizes.heads), wide=True),
        "B": put(torch.randn(*steps, sizes.groups, sizes.state_size)),
        "C": put(torch.randn(*steps, sizes.groups, sizes.state_size)),
    }
    return {name: relayout(x, case.layout).requires_grad_() for name, x in moving.items()} | {
        "A": put(-case.decay * (0.1 + 0.9 * torch.rand(sizes.heads)), wide=True),
        "D": put(torch.randn(sizes.heads)),
    }


def _row_by_row(
    scan: Function, lengths: tuple[int, ...], A: Tensor, D: Tensor, **given: Any
) -> Any:
    rows = zip(*(x.split(lengths, dim=1) for x in given.values()), strict=True)
    return torch.cat([scan(*row, A, D)[0] for row in rows], dim=1)


def _scan(case: _Scan, variant: Variant) -> Function:
    if len(case.lengths) == 1:
        return mamba2.ssd(variant.backend, variant.device)
    packing = Packing.of(case.lengths, variant.device)
    return partial(mamba2.packed_ssd(variant.backend, variant.device), packing)


def _check_scan(case: _Scan, variant: Variant) -> Report:
    inputs, is_packed = _draw_scan(case, variant), len(case.lengths) > 1
    slow: list[Function] = [references.ssd, partial(mamba2.chunked_ssd, narrow=True)]
    reference, baseline = (partial(_row_by_row, f, case.lengths) if is_packed else f for f in slow)
    outputs = _OUTPUTS[:1] if is_packed else _OUTPUTS
    return check_parity(
        _scan(case, variant),
        reference,
        inputs,
        baseline=baseline if variant.backend == "fla" else None,
        axes=present(_AXES, inputs, outputs),
        outputs=outputs,
        gradient_layouts=[case.layout],
    )


def _scan_workload(lengths: tuple[int, ...], variant: Variant) -> Workload:
    case = _Scan(tuple(16 * n for n in lengths) if variant.device == "cuda" else lengths)
    return Workload(_scan(case, variant), _draw_scan(case, variant), _OUTPUTS)


SSD_GATE = Gate(
    "ssd",
    each_backend,
    parity=lambda _: {name: partial(_check_scan, case) for name, case in _SCANS.items()},
    repeat=lambda _: {
        "past-boundary": partial(_scan_workload, (65,)),
        "packed": partial(_scan_workload, (40, 3, 20)),
    },
    triton={"fla": LAUNCH_EVIDENCE["ssd"]},
    follows_plan=False,
)


@frozen
class _Norm:
    length: int = 9
    groups: int | None = None
    """In place of the model's."""
    before_gate: bool = False
    size: float = 1.0
    wide_weight: bool = False
    layout: Layout = "dense"


_NORMS = {
    "gate-first": _Norm(),
    "norm-first": _Norm(before_gate=True),
    "two-groups": _Norm(groups=2),
    "length-1": _Norm(length=1),
    "near-epsilon": _Norm(size=_EPSILON**0.5),
    "fp32-weight": _Norm(wide_weight=True),
    "non-contiguous": _Norm(layout="sliced"),
    "non-contiguous-transposed": _Norm(layout="transposed"),
}


def _draw_norm(case: _Norm, variant: Variant) -> dict[str, Any]:
    sizes = _sizes(variant)
    width = sizes.heads * sizes.head_dim
    x, gate = (
        relayout(variant.put(size * torch.randn(2, case.length, width)), case.layout)
        for size in (case.size, 2.0)
    )
    return {
        "x": x.requires_grad_(),
        "gate": gate.requires_grad_(),
        "weight": variant.put(1 + 0.3 * torch.randn(width), wide=case.wide_weight),
        "epsilon": _EPSILON,
        "group_size": width // (case.groups or sizes.groups),
        "norm_before_gate": case.before_gate,
    }


def _check_norm(case: _Norm, variant: Variant) -> Report:
    return check_parity(
        mamba2.gated_norm(variant.backend, variant.device),
        references.gated_norm,
        _draw_norm(case, variant),
        axes=dict.fromkeys(("x", "gate", "output"), "btc"),
        chunk=1,
        gradient_layouts=[case.layout],
    )


def _norm_workload(variant: Variant) -> Workload:
    inputs = _draw_norm(_Norm(1000 if variant.device == "cuda" else 5), variant)
    return Workload(mamba2.gated_norm(variant.backend, variant.device), inputs)


GATED_NORM_GATE = Gate(
    "gated_norm",
    each_backend,
    parity=lambda _: {name: partial(_check_norm, case) for name, case in _NORMS.items()},
    repeat=lambda _: {"gate-first": _norm_workload},
    triton={"fla": LAUNCH_EVIDENCE["gated_norm"]},
    follows_plan=False,
)
