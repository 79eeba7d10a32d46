"""Rows laid end to end with no padding. Only the layers that mix tokens need their bounds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from attrs import frozen
from torch import Tensor


@frozen(eq=False)
class Packing:
    lengths: tuple[int, ...]
    positions: Tensor
    """(1, tokens): each token's place in its row."""
    _to_rows: Tensor
    _from_rows: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str) -> "Packing":
        sizes = np.array(lengths)
        starts, columns = sizes.cumsum() - sizes, np.arange(sizes.max())
        real = columns < sizes[:, None]
        # Padding repeats the row's last token. Being causal, no real token sees it.
        to_rows = starts[:, None] + np.minimum(columns, sizes[:, None] - 1)
        arrays = (real.nonzero()[1][None], to_rows.flatten(), np.flatnonzero(real))
        return cls(tuple(lengths), *(send(array, device) for array in arrays))

    def by_rows(self, function: Callable[..., Tensor], *packed: Tensor) -> Tensor:
        """Run a causal function of right-padded (rows, width, ...) tensors on (1, tokens, ...)."""
        shape = (len(self.lengths), -1)
        rows = (x[0].index_select(0, self._to_rows).unflatten(0, shape) for x in packed)
        return function(*rows).flatten(0, 1).index_select(0, self._from_rows)[None]


def send(values: Any, device: torch.device | str) -> Tensor:
    """Whole numbers to the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.asarray(values, dtype=np.int64))
    if torch.device(device).type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
