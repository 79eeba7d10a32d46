"""A gate calls a `portable` back end from outside portable arithmetic. This takes it inside."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from harness.kernels.portable.mode import is_portable, portable_arithmetic

Function = Callable[..., Any]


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
