"""Rows laid end to end with no padding. Only the layers that mix tokens need their bounds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from attrs import field, frozen
from torch import Tensor

from harness.errors import UsageError

CHUNK = 64
"""The tokens that fla's kernels take at a time."""


@frozen(eq=False)
class Packing:
    _lengths: tuple[int, ...] | None
    positions: Tensor
    """(1, tokens): each token's place in its row."""
    longest: int
    """No row is longer."""
    _derived: dict[str, Any] = field(factory=dict)

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | str, longest: int = 0) -> "Packing":
        positions = send(_count_up(np.array(lengths))[1][None], device)
        return cls(tuple(lengths), positions, max(longest, *lengths))

    def on_device_alone(self) -> "Packing":
        """A copy for a CUDA graph, which would keep for ever what it had read on the host."""
        derived = {"bounds": self.bounds.clone(), "chunks": self.chunks.clone()}
        return Packing(None, self.positions.clone(), self.longest, derived)

    def overwrite(self, other: "Packing") -> None:
        """Give such a copy the rows of another packing with the same shapes."""
        self.positions.copy_(other.positions)
        self.bounds.copy_(other.bounds)
        self.chunks.copy_(other.chunks)

    @property
    def lengths(self) -> tuple[int, ...]:
        if self._lengths is None:
            raise UsageError(
                "this model's kernels read the rows' lengths on the host, which a CUDA graph "
                "cannot do: turn train.graphs off"
            )
        return self._lengths

    @property
    def bounds(self) -> Tensor:
        """Where each row starts, and then where the last one ends."""
        return self._once("bounds", lambda sizes: np.append(0, sizes.cumsum()))

    @property
    def host_bounds(self) -> Tensor:
        """The same on the CPU, where reading them does not wait for the GPU."""
        if "host" not in self._derived:
            self._derived["host"] = torch.tensor((0, *self.lengths)).cumsum(0)
        return self._derived["host"]

    @property
    def chunks(self) -> Tensor:
        """(chunks, 2): for each piece of up to `CHUNK` tokens, its row and its number there."""
        return self._once("chunks", lambda sizes: np.stack(_count_up(-(-sizes // CHUNK)), axis=1))

    def by_rows(self, function: Callable[..., Tensor], *packed: Tensor) -> Tensor:
        """Run a causal function of right-padded (rows, width, ...) tensors on (1, tokens, ...)."""
        shape, padding = (len(self.lengths), -1), self._once("padding", _padding)
        to_rows, from_rows = self._once("to rows", _to_rows), self._once("from rows", _from_rows)
        rows = (_Moved.apply(x.squeeze(0), to_rows, from_rows).unflatten(0, shape) for x in packed)
        return _Moved.apply(function(*rows).flatten(0, 1), from_rows, to_rows, padding)[None]

    def _once(self, key: str, make: Callable[[Any], Any]) -> Tensor:
        if key not in self._derived:
            self._derived[key] = send(make(np.array(self.lengths)), self.positions.device)
        return self._derived[key]


class _Moved(torch.autograd.Function):
    """`index_select`, whose backward need add nothing up, as padding has no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor, padding: Any = None) -> Tensor:
        ctx.back, ctx.padding = back, padding
        return x.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dy.index_select(0, ctx.back)
        if ctx.padding is not None:
            dx.index_fill_(0, ctx.padding, 0)
        return dx, None, None, None


def by_rows(packing: Packing | None, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Whether the rows are packed or right-padded."""
    return packing.by_rows(function, *tensors) if packing else function(*tensors)


def _count_up(sizes: Any) -> tuple[Any, Any]:
    """For each item of groups with these sizes: its group, and its place in that."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return groups, np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups]


def _to_rows(sizes: Any) -> Any:
    """Padding repeats the row's last token. Being causal, no real token sees it."""
    starts, columns = sizes.cumsum() - sizes, np.arange(sizes.max())
    return (starts[:, None] + np.minimum(columns, sizes[:, None] - 1)).flatten()


def _from_rows(sizes: Any) -> Any:
    rows, columns = _count_up(sizes)
    return rows * sizes.max() + columns


def _padding(sizes: Any) -> Any:
    return np.flatnonzero(np.arange(sizes.max()) >= sizes[:, None])


def send(values: Any, device: torch.device | str) -> Tensor:
    """Whole numbers to the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.asarray(values, dtype=np.int64))
    if torch.device(device).type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
