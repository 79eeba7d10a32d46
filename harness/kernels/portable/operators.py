"""What takes the place of each of torch's inexact operators. Tensors arrive here in FP32.

A function has its operator's name and arguments. For a form that it lacks, it gives
`NotImplemented`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.kernels.portable import elementary, fused, sums
from harness.kernels.portable.elementary import divide, exp, sigmoid
from harness.kernels.portable.sums import product, total

Operator = Callable[..., Any]
Axes = Sequence[int] | None
_NO_REDUCTION = 0
_CUBIC, _ROOT_TWO_OVER_PI = 0.044715, math.sqrt(2 / math.pi)

OPERATORS: dict[str, Operator] = {
    **{
        name: getattr(elementary, name)
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sigmoid", "tanh", "erf")
    },
    **dict.fromkeys(("mm", "bmm"), product),
    "sin": elementary.sine,
    "cos": elementary.cosine,
    "sum": total,
    "cumsum": sums.running_total,
    "reciprocal": lambda x: divide(1.0, x),
    # Between -0 and 0, the winner depends on the order.
    "amax": lambda x, axes=(), keepdim=False: x.amax(axes, keepdim) + 0.0,
    "relu": lambda x: torch.where(x <= 0, 0.0, x),
    "threshold_backward": lambda dy, x, threshold: torch.where(x <= threshold, 0.0, dy),
    "sigmoid_backward": lambda dy, y: dy * (1.0 - y) * y,
    "tanh_backward": lambda dy, y: dy * (1.0 - y * y),
}


def _operator(function: Operator) -> Operator:
    OPERATORS[function.__name__.removeprefix("aten_")] = function
    return function


@_operator
def aten_add(a: Tensor, b: Any, alpha: float = 1) -> Tensor:
    return a + (b if alpha == 1 else b * alpha)


@_operator
def aten_sub(a: Tensor, b: Any, alpha: float = 1) -> Tensor:
    return a - (b if alpha == 1 else b * alpha)


@_operator
def aten_rsub(a: Tensor, b: Any, alpha: float = 1) -> Tensor:
    return b - (a if alpha == 1 else a * alpha)


@_operator
def aten_mul(a: Tensor, b: Any) -> Tensor:
    return a * b


@_operator
def aten_div(a: Tensor, b: Any, rounding_mode: str | None = None) -> Tensor:
    return NotImplemented if rounding_mode else divide(a, b)


@_operator
def aten_addcmul(x: Tensor, a: Tensor, b: Tensor, value: float = 1) -> Tensor:
    return aten_add(x, a * b, value)


@_operator
def aten_clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


@_operator
def aten_pow(base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor):
        base = torch.as_tensor(base, dtype=torch.float64, device=exponent.device)
        return elementary.power(base, exponent) if (base > 0).all() else NotImplemented
    if exponent in (1, 2, 3):
        return (
            base.clone() if exponent == 1 else functools.reduce(torch.mul, [base] * int(exponent))
        )
    if exponent in (0.5, -0.5):
        return elementary.sqrt(base) if exponent > 0 else elementary.rsqrt(base)
    return NotImplemented


@_operator
def aten_mean(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    summed = total(x, axes, keepdim)
    return divide(summed, x.numel() // max(summed.numel(), 1))


@_operator
def aten_linalg_vector_norm(
    x: Tensor, order: float = 2, axes: Axes = None, keepdim: bool = False
) -> Tensor:
    return elementary.sqrt(total(x * x, axes, keepdim)) if order == 2 else NotImplemented


@_operator
def aten_index_add(x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return sums.add_at(x, axis, index, source) if alpha == 1 and len(index) else NotImplemented


@_operator
def aten_silu(x: Tensor) -> Tensor:
    return fused.pointwise("silu", x) if fused.takes(x) else divide(x, exp(-x).add_(1.0))


@_operator
def aten_silu_backward(dy: Tensor, x: Tensor) -> Tensor:
    if fused.takes(x):
        return fused.pointwise("silu_backward", x, dy)
    opening = sigmoid(x)
    return (1.0 - opening).mul_(x).add_(1.0).mul_(opening).mul_(dy)


@_operator
def aten_softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x > threshold, x, elementary.log1p(exp(x))) if beta == 1 else NotImplemented


@_operator
def aten_softplus_backward(dy: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x > threshold, dy, dy * sigmoid(x)) if beta == 1 else NotImplemented


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return sigmoid((x * x * x * _CUBIC + x) * (2 * _ROOT_TWO_OVER_PI))
    return (elementary.erf(x * math.sqrt(0.5)) + 1.0) * 0.5


@_operator
def aten_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return x * _gelu_gate(x, approximate)


@_operator
def aten_gelu_backward(dy: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1.0 - gate) * (x * x * (3 * _CUBIC) + 1.0) * (2 * _ROOT_TWO_OVER_PI)
    else:
        slope = exp(x * x * -0.5) * (_ROOT_TWO_OVER_PI / 2)
    return dy * (gate + x * slope)


@_operator
def aten__softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    if half_to_float:
        return NotImplemented
    if not x.numel():
        return x.clone()
    weights = exp(x - x.amax(axis, keepdim=True))
    return divide(weights, total(weights, [axis], keepdim=True))


@_operator
def aten__softmax_backward_data(dy: Tensor, y: Tensor, axis: int, _: torch.dtype) -> Tensor:
    return (dy - total(dy * y, [axis], keepdim=True)).mul_(y)


@_operator
def aten__log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    if half_to_float:
        return NotImplemented
    if not x.numel():
        return x.clone()
    shifted = x - (x.amax(axis, keepdim=True) + 0.0)
    return shifted.sub_(elementary.log(total(exp(shifted), [axis], keepdim=True)))


@_operator
def aten__log_softmax_backward_data(dy: Tensor, y: Tensor, axis: int, _: torch.dtype) -> Tensor:
    return dy - exp(y).mul_(total(dy, [axis], keepdim=True))


@_operator
def aten_logsumexp(x: Tensor, axes: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(axes, keepdim=True).nan_to_num(posinf=0.0, neginf=0.0)
    result = elementary.log(total(exp(x - top), axes, keepdim=True)) + top
    return result if keepdim else result.squeeze(tuple(axes))


@_operator
def aten_nll_loss_forward(
    x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Any:
    if weight is not None or reduction != _NO_REDUCTION:
        return NotImplemented
    return torch.ops.aten.nll_loss_forward(x, labels, weight, reduction, ignored)  # it only picks


@_operator
def aten_nll_loss_backward(dy: Tensor, x: Tensor, labels: Tensor, *rest: Any) -> Tensor:
    weight, reduction, *_ = rest
    if weight is not None or reduction != _NO_REDUCTION:
        return NotImplemented
    return torch.ops.aten.nll_loss_backward(dy, x, labels, *rest) + 0.0


@_operator
def aten_native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float
) -> tuple[Tensor, ...]:
    axes = range(-len(shape), 0)
    centred = x - (mean := aten_mean(x, axes, keepdim=True))
    inverse = elementary.rsqrt(aten_mean(centred * centred, axes, keepdim=True) + epsilon)
    y = centred * inverse if weight is None else centred * inverse * weight
    return y if bias is None else y + bias, mean, inverse


@_operator
def aten_native_layer_norm_backward(dy: Tensor, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    mean, inverse, weight, _, (_, *trained) = rest
    if any(trained):
        return NotImplemented
    axes, unit = range(-len(shape), 0), (x - mean) * inverse
    back = dy if weight is None else dy * weight
    along = aten_mean(back, axes, keepdim=True) + unit * aten_mean(back * unit, axes, keepdim=True)
    return (back - along) * inverse, None, None


@_operator
def aten_sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return tuple((x + 0).sort(dim=dim, descending=descending, stable=True))


@_operator
def aten_topk(x: Tensor, count: int, axis: int = -1, largest: bool = True, _: bool = True) -> Any:
    """A tie goes to the first."""
    return tuple(part.narrow(axis, 0, count) for part in aten_sort(x, axis, largest))
