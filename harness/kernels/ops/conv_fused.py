"""The causal conv with SiLU for a frozen weight, split into contiguous queries, keys and values.

fla's conv always sums a weight gradient, and its one output would be copied apart and back again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels import ops
from harness.kernels.ops.pointwise import as_rows, require_frozen

_ROWS, _COLUMNS = 32, 128


def split_conv(
    x: Tensor,
    weight: Tensor,
    widths: Sequence[int],
    positions: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`x` is (B, T, D) and `weight` (D, window). `positions` starts from 0 at each packed row."""
    require_frozen("conv", weight, bias)
    if positions is None:
        positions = torch.arange(x.shape[1], device=x.device).repeat(len(x))
    return _SplitConv.apply(x, weight.T.contiguous(), bias, positions.contiguous(), widths)


class _SplitConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: Tensor, bias: Any, positions: Tensor, widths: Sequence[int]
    ) -> tuple[Tensor, ...]:
        rows = as_rows(x)
        ctx.save_for_backward(rows, taps, bias, positions)
        ctx.widths, ctx.shape = list(widths), x.shape
        parts = tuple(x.new_empty(*x.shape[:-1], width) for width in widths)
        _windows((rows, taps, bias, positions), [None] * len(parts), [*map(as_rows, parts)])
        return parts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        rows, taps, _, positions = saved = ctx.saved_tensors
        dsum, dx = rows.new_empty(rows.shape), rows.new_empty(ctx.shape)
        _windows(saved, [as_rows(dy) for dy in dys], dsum.split(ctx.widths, 1))
        ops.conv_triton.conv_spread[_grid(rows)](
            dsum, taps, positions, dx, *rows.shape, len(taps), _ROWS, _COLUMNS
        )
        return dx, None, None, None, None


def _windows(inputs: Sequence[Any], dys: Sequence[Tensor | None], outs: Sequence[Tensor]) -> None:
    (x, taps, *_), first = inputs, 0
    for dy, out in zip(dys, outs, strict=True):
        ops.conv_triton.conv_window[_grid(out)](
            *(*inputs, dy, out, *out.shape, first, x.shape[1]),
            *(x.stride(0), 0 if dy is None else dy.stride(0), out.stride(0)),
            *(len(taps), _ROWS, _COLUMNS),
        )
        first += out.shape[1]


def _grid(matrix: Tensor) -> tuple[int]:
    return (-(-matrix.shape[0] // _ROWS) * -(-matrix.shape[1] // _COLUMNS),)
