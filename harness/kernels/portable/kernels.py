"""The `portable` back ends of attention, Gated DeltaNet and the conv, in plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from harness.kernels.portable.mode import is_portable, portable_arithmetic
from harness.kernels.portable.sums import product_bits

Function = Callable[..., Any]
CHUNK = 32
_FP32_EXPONENT, _LEAST_SCALE = 0xFF << 23, 1 / (1 << 60)


def mix(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values` over tokens, where one with no weight moves no bit.

    A column's grid would follow its largest value, even a later token's. So each token's scale goes
    into its weights, and its values go onto one fixed grid, which any column's grid then holds.
    """
    top = values.detach().abs().amax(-1, keepdim=True).clamp(min=_LEAST_SCALE)
    scale = (top.view(torch.int32) & _FP32_EXPONENT).view(torch.float32) * 2.0
    unit, steps = values / scale, float(1 << product_bits(values.shape[-2]) - 1)
    rounding = ((unit * steps).round() / steps - unit).detach()
    return (weights * scale.mT) @ (unit + rounding)


def portably(function: Function) -> Function:
    """It runs in portable arithmetic, and so does its backward, wherever it is called from."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if is_portable():
            return function(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))

        def of_leaves(given: list[Any]) -> Any:
            args, kwargs = tree_unflatten(given, structure)
            return function(*args, **kwargs)

        return _Portably.apply(of_leaves, *leaves)

    return run


class _Portably(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *leaves: Any) -> Any:
        own = [x.detach().requires_grad_(x.requires_grad) if _is_float(x) else x for x in leaves]
        with torch.enable_grad(), portable_arithmetic():
            result = function(own)
        ctx.leaves, ctx.outputs = own, result if isinstance(result, tuple) else (result,)
        outputs = tuple(x if x is None else x.detach() for x in ctx.outputs)
        return outputs if isinstance(result, tuple) else outputs[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        pairs = [(y, dy) for y, dy in zip(ctx.outputs, dys, strict=True) if y is not None]
        with portable_arithmetic():
            torch.autograd.backward([y for y, _ in pairs], [dy for _, dy in pairs])
        return None, *(x.grad if _is_float(x) else None for x in ctx.leaves)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
