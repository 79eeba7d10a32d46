"""A table that stays in the host's memory, from which the GPU reads the rows that it looks up."""

from typing import Any

import torch
from torch import Tensor

from harness.kernels.lazy import Source, dense

_AT_ONCE = 1 << 24


class InHostMemory(Source):
    """CUDA maps pinned memory into the GPU's addresses. So a lookup needs no wait for the host."""

    nbytes = 0

    def __init__(self, weight: Tensor) -> None:
        self.dtype, self.count = weight.dtype, weight.numel()
        pinned = torch.empty(self.count, dtype=self.dtype, pin_memory=True)
        for start in range(0, self.count, _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            pinned[part] = dense(weight.view(-1)[part])
        self._mapped = torch.as_tensor(_Mapped(pinned)).view(self.dtype)
        self.device = self._mapped.device

    def read(self, start: int, stop: int) -> Tensor:
        return self._mapped[start:stop]


class _Mapped:
    def __init__(self, pinned: Tensor) -> None:
        self._pinned = pinned
        self.__cuda_array_interface__: dict[str, Any] = {
            "version": 2,
            "shape": (pinned.nbytes,),
            "typestr": "|u1",
            "data": (pinned.data_ptr(), False),
        }
