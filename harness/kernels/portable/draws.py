"""Random numbers from the integers of Philox, a counter-based generator, made on the host.

Each tensor's key is one integer from torch's CPU generator, so seeding and forking work as ever.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_NORMAL_TERMS, _TERM_VALUES = 4, 1 << 16


def uniform(shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    """Multiples of 2⁻²⁴, from 0 to under 1."""
    whole = (_words(shape, generator) >> np.uint64(40)).astype(np.float32)
    return torch.from_numpy(whole).view(*shape, 1).squeeze(-1) * (1 / (1 << 24))


def normal(shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    """The sum of four uniform terms: near enough for weights, and within 3.5 deviations."""
    terms = _words(shape, generator).view(np.uint16).reshape(-1, _NORMAL_TERMS)
    sums = torch.from_numpy(terms.sum(1, dtype=np.int32)).view(*shape, 1).squeeze(-1)
    deviation = math.sqrt(_NORMAL_TERMS * (_TERM_VALUES * _TERM_VALUES - 1) / 12)
    return (sums - _NORMAL_TERMS * (_TERM_VALUES - 1) // 2).float() * (1 / deviation)


def _words(shape: Sequence[int], generator: torch.Generator | None) -> np.ndarray:
    key = int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
    return np.random.Philox(key=key).random_raw(math.prod(shape))
