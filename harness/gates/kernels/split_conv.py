"""The conv gate's cases for our fused conv, whose weight is frozen and whose output is split."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from harness.gates.engine.execution import Layout, Workload, relayout
from harness.gates.engine.gate import ParityCases, Variant
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import references
from harness.kernels.ops import conv_fused
from harness.kernels.packing import Packing

_OUTPUTS = ("q", "k", "v")


def cases() -> ParityCases:
    return {
        "packed": partial(_check, (2, 31, 1, 3, 30)),
        "length-1": partial(_check, (1,), rows=2),
        "under-window": partial(_check, (2,), rows=2),
        "on-boundary": partial(_check, (32,)),
        "past-boundary": partial(_check, (37,), rows=2),
        "non-contiguous": partial(_check, (9,), rows=2, layout="sliced"),
        "non-contiguous-transposed": partial(_check, (9,), layout="transposed"),
        "fp32-weight": partial(_check, (9,), wide=True),
        "narrow-parts": partial(_check, (9,), widths=(48, 48, 144)),
    }


def workload(variant: Variant) -> Workload:
    lengths = (1000, 3, 700) if variant.device == "cuda" else (30, 3)
    return Workload(_kernel, _draw(variant, lengths, 1, "dense", ()), _OUTPUTS)


def _draw(
    variant: Variant,
    lengths: tuple[int, ...],
    rows: int,
    layout: Layout,
    widths: tuple[int, ...],
    wide: bool = False,
) -> dict[str, Any]:
    shapes = variant.bench.shapes
    keys = shapes.linear_num_key_heads * shapes.linear_key_head_dim
    widths = widths or (keys, keys, shapes.conv_channels - 2 * keys)
    x = relayout(variant.put(torch.randn(rows, sum(lengths), sum(widths))), layout)
    weight = variant.put(0.5 * torch.randn(sum(widths), shapes.linear_conv_kernel_dim), wide=wide)
    return {"x": x.requires_grad_(), "weight": weight, "widths": widths, "lengths": lengths}


def _kernel(x: Tensor, weight: Tensor, widths: list[int], lengths: list[int]) -> tuple[Tensor, ...]:
    positions = Packing.of(lengths, x.device).positions if len(lengths) > 1 else None
    return conv_fused.split_conv(x, weight, widths, positions)


def _reference(x: Tensor, weight: Tensor, widths: list[int], lengths: list[int]) -> Any:
    bounds = torch.tensor([*accumulate(lengths, initial=0)]) if len(lengths) > 1 else None
    return references.causal_conv(x, weight, cu_seqlens=bounds)[0].split(widths, dim=-1)


def _check(
    lengths: tuple[int, ...],
    variant: Variant,
    rows: int = 1,
    layout: Layout = "dense",
    widths: tuple[int, ...] = (),
    wide: bool = False,
) -> Report:
    return check_parity(
        _kernel,
        _reference,
        _draw(variant, lengths, rows, layout, widths, wide),
        axes=dict.fromkeys(("x", *_OUTPUTS), "btc"),
        chunk=1,
        outputs=_OUTPUTS,
        gradient_layouts=[layout],
    )
