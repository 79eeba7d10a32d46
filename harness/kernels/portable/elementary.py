"""Elementary functions of FP32 tensors, one IEEE operation at a time.

Each is a reduction of its argument and a Taylor series. Only `exp` is hot, and so stays in FP32.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from harness.kernels.portable import fused

_LN2, _LOG2_E = 0.6931471805599453, 1.4426950408889634
_LN2_HIGH = 355 / 512
"""So short that its product with any exponent is exact."""
_HALF_PI_HIGH, _HALF_PI_LOW = 1.5707963267341256, 6.077100506506192e-11
"""The first has 33 bits, for the same reason."""
_EXP = [1 / math.factorial(n) for n in range(13)]
_ATANH = [1 / (2 * n + 1) for n in range(11)]
_SINE, _COSINE = ([(-1) ** n / math.factorial(2 * n + odd) for n in range(8)] for odd in (1, 0))
_ERFC = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
"""Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7."""


def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Given a scalar, CUDA would multiply by its reciprocal, and so would torch's `a / b` here."""
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    dtype = torch.result_type(a, b)
    dtype = dtype if dtype.is_floating_point else torch.float32
    device = max(tensors, key=lambda x: x.is_cuda).device
    # Filled there, for a copy to a GPU would wait for it.
    fill = functools.partial(torch.full, (), dtype=dtype, device=device)
    return torch.div(*(x.to(device, dtype) if isinstance(x, Tensor) else fill(x) for x in (a, b)))


def sqrt(x: Tensor) -> Tensor:
    """A vendor's may be off by a last bit, which in float64 cannot move this rounding."""
    return x.double().sqrt().float()


def rsqrt(x: Tensor) -> Tensor:
    return divide(1.0, sqrt(x))


def exp(x: Tensor) -> Tensor:
    """It is 0 below -87.7, and infinite above 88.4."""
    if fused.takes(x):
        return fused.pointwise("exp", x)
    rest = x.clamp(-88.0, 89.0)
    exponent = (rest * _LOG2_E).round_()
    rest.sub_(exponent * _LN2_HIGH).sub_(exponent * (_LN2 - _LN2_HIGH))
    power = exponent.int().add_(127).bitwise_left_shift_(23).view(torch.float32)
    return _polynomial(rest, _EXP[:8]).mul_(power)


def sigmoid(x: Tensor) -> Tensor:
    return fused.pointwise("sigmoid", x) if fused.takes(x) else divide(1.0, exp(-x).add_(1.0))


def expm1(x: Tensor) -> Tensor:
    return _wide_expm1(x.double()).float()


def tanh(x: Tensor) -> Tensor:
    grown = _wide_expm1(x.double().clamp_(-20.0, 20.0).mul_(2.0))
    return divide(grown, grown + 2.0).float()


def erf(x: Tensor) -> Tensor:
    size = x.double().abs_().clamp_(max=6.0)
    tail = _polynomial(divide(1.0, size * 0.3275911 + 1.0), _ERFC) * _wide_exp(-(size * size))
    return torch.where(x < 0, tail - 1.0, 1.0 - tail).float()


def log(x: Tensor) -> Tensor:
    return _wide_log(x.double()).float()


def log1p(x: Tensor) -> Tensor:
    # Below this, adding 1 would lose more than the series' second term.
    return torch.where(x.abs() < 1e-8, x, _wide_log(x.double() + 1.0).float())


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Of a positive base."""
    return _wide_exp(_wide_log(base.double()) * exponent.double()).float()


def sine(x: Tensor, quarter_turns: int = 0) -> Tensor:
    """Of `x` and so many quarter turns more, in the type of `x`."""
    turns = (x.double() * (2 / math.pi)).round_()
    rest = x.double() - turns * _HALF_PI_HIGH - turns * _HALF_PI_LOW
    quadrant, square = turns.long() + quarter_turns, rest * rest
    odd, even = _polynomial(square, _SINE) * rest, _polynomial(square, _COSINE)
    value = torch.where(quadrant & 1 == 0, odd, even)
    return torch.where(quadrant & 2 == 0, value, -value).to(x.dtype)


def cosine(x: Tensor) -> Tensor:
    return sine(x, quarter_turns=1)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """From the constant term up."""
    value = (x * coefficients[-1]).add_(coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        value.mul_(x).add_(coefficient)
    return value


def _wide_exp(x: Tensor) -> Tensor:
    x = x.clamp(-700.0, 700.0)
    exponent = (x * _LOG2_E).round_()
    power = ((exponent.long() + 1023) << 52).view(torch.float64)
    return _polynomial(x - exponent * _LN2, _EXP) * power


def _wide_expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.25, _polynomial(x, _EXP[1:]) * x, _wide_exp(x) - 1.0)


def _wide_log(x: Tensor) -> Tensor:
    # So that what remains lies between √½ and √2.
    exponent = ((x * 1.4142135623730951).view(torch.int64) >> 52) - 1023
    rest = x * ((1023 - exponent) << 52).view(torch.float64)
    ratio = divide(rest - 1.0, rest + 1.0)
    value = _polynomial(ratio * ratio, _ATANH) * ratio * 2.0 + exponent.double() * _LN2
    special = torch.where(x == 0, -math.inf, torch.where(x < 0, math.nan, x))
    return torch.where((x > 0) & (x < math.inf), value, special)
