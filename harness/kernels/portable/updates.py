"""What takes the place of the operators that draw random numbers, or update tensors in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.kernels.portable import draws
from harness.kernels.portable.elementary import divide, sqrt

Tensors = Sequence[Tensor]


def _new(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(shape: Sequence[int], generator: Any = None, **options: Any) -> Tensor:
        return torch.empty(shape, **options).copy_(draw(shape, generator))

    return make


def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0, generator: Any = None) -> Tensor:
    return x.copy_(draws.uniform(x.shape, generator) * (high - low) + low)


def _normal(x: Tensor, mean: float = 0.0, deviation: float = 1.0, generator: Any = None) -> Tensor:
    return x.copy_(draws.normal(x.shape, generator) * deviation + mean)


def _bernoulli(x: Tensor, chance: float = 0.5, generator: Any = None) -> Tensor:
    return x.copy_(draws.uniform(x.shape, generator) < chance)


def _put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """Of several values for one place, a device may keep any. So each must be found again."""
    if accumulate:
        return NotImplemented
    put = values.to(x, copy=True)
    found = torch.ops.aten.index(torch.ops.aten.index_put_(x, indices, put), indices)
    is_same = (found == put) & (found.signbit() == put.signbit()) | found.isnan() & put.isnan()
    return x if is_same.all() else NotImplemented


def _each(method: Callable[[Tensor, float], Tensor]) -> Callable[..., Any]:
    def update(tensors: Tensors, scalar: Any, alpha: float = 1) -> Any:
        if alpha != 1 or isinstance(scalar, list):
            return NotImplemented
        if any(tensor.dtype != torch.float32 for tensor in tensors):
            return NotImplemented
        for tensor in tensors:
            method(tensor, scalar)
        return None

    return update


def _adamw(weights: Tensors, *lists: Tensors, **settings: Any) -> Any:
    gradients, means, squares, _, steps = lists
    if any(settings.get(name) for name in ("weight_decay", "amsgrad", "maximize", "grad_scale")):
        return NotImplemented
    beta1, beta2 = settings["beta1"], settings["beta2"]
    for x, g, mean, square, step in zip(weights, gradients, means, squares, steps, strict=True):
        mean.mul_(beta1).add_(g * (1 - beta1))
        square.mul_(beta2).add_(g * g * (1 - beta2))
        spread = divide(sqrt(square), math.sqrt(1 - _power(beta2, int(step)))) + settings["eps"]
        x.sub_(divide(mean, spread) * (settings["lr"] / (1 - _power(beta1, int(step)))))
    return None


def _power(base: float, exponent: int) -> float:
    """By squaring, for libm's `pow` is not fixed."""
    result = 1.0
    for bit in f"{exponent:b}":
        result = result * result * (base if bit == "1" else 1.0)
    return result


UPDATES: dict[str, Callable[..., Any]] = {
    "rand": _new(draws.uniform),
    "randn": _new(draws.normal),
    "uniform_": _uniform,
    "normal_": _normal,
    "bernoulli_": _bernoulli,
    "index_put": lambda x, *rest: _put(x.clone(), *rest),
    "index_put_": _put,
    "_foreach_add_": _each(Tensor.add_),
    "_foreach_mul_": _each(Tensor.mul_),
    "_fused_adamw_": _adamw,
}
