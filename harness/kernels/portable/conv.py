"""The `portable` back end of the causal conv with SiLU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, silu

from harness.kernels.portable import fused
from harness.kernels.portable.mode import as_one_operator


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, None]:
    sums = _Windows.apply(x.float(), weight.float().T.flip(0).contiguous())
    return silu(sums if bias is None else sums + bias.float()).to(x.dtype), None


class _Windows(torch.autograd.Function):
    """`taps` is (window, channels), with the weight of a token itself first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x if taps.requires_grad else None, taps)
        return _window_sums(x, taps, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        (x, taps), dtaps = ctx.saved_tensors, None
        if x is not None:
            lagged = (pad(x, (0, 0, lag, 0))[:, : x.shape[1]] for lag in range(len(taps)))
            dtaps = torch.stack([(dy * earlier).sum((0, 1)) for earlier in lagged])
        return _window_sums(dy, taps, backward=True), dtaps


@as_one_operator
def _window_sums(x: Tensor, taps: Tensor, *, backward: bool) -> Tensor:
    if fused.takes(x):
        return fused.window_sums(x, taps, backward=backward)
    sums = x * taps[0]
    for lag in range(1, len(taps)):
        early, late = slice(None, -lag), slice(lag, None)
        source, target = (late, early) if backward else (early, late)
        sums[:, target].add_(x[:, source] * taps[lag])
    return sums
