"""Errors by tile, so that one bad head or chunk is not averaged away."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from harness.errors import UsageError

_BLOCK = 64
_LONGEST_SPLIT_BY_INDEX = 32
_SMALLEST_SCALE = 0.05

Tiling = list[tuple[str | None, int]]
"""For each axis, what a position along it is called, and the length of a tile."""


def tiling(shape: torch.Size, axes: str | None, chunk: int) -> Tiling:
    """`axes` has a letter an axis: b row, t time, h head, c channel, and `.` to keep it whole."""
    if axes is None:
        *leading, _ = shape
        steps = [1 if size <= _LONGEST_SPLIT_BY_INDEX else _BLOCK for size in leading] + [_BLOCK]
        return [(f"axis {axis} tile", step) for axis, step in enumerate(steps)]
    meanings = {"b": ("row", 1), "t": ("chunk", chunk), "h": ("head", 1), "c": ("block", _BLOCK)}
    if len(axes) != len(shape) or not set(axes) <= {*meanings, "."}:
        raise UsageError(f"the axes {axes!r} do not describe a tensor of shape {tuple(shape)}")
    return [meanings.get(letter, (None, size)) for letter, size in zip(axes, shape, strict=True)]


def worst_tile(
    found: Tensor, expected: Tensor, tiles: Tiling, scale: float
) -> tuple[float, dict[str, int]]:
    """The largest relative L2 error of a tile, and where it is. NaN counts as infinite.

    A tile of small values is measured against a share of `scale`, the whole tensor's RMS. The
    fewer its elements, the larger that share: a lone element may be near zero by chance.
    """
    difference = (found.double() - expected).nan_to_num(math.inf, math.inf, math.inf)
    counts = _tile_sums(torch.ones_like(expected), tiles)
    least = scale * (2 / counts.sqrt()).clamp(_SMALLEST_SCALE, 1)
    size = (_tile_sums(expected.square(), tiles) / counts).sqrt().maximum(least)
    errors = ((_tile_sums(difference.square(), tiles) / counts).sqrt() / size).cpu()
    position = torch.unravel_index(errors.argmax(), errors.shape)
    where = {name: int(index) for (name, _), index in zip(tiles, position, strict=True) if name}
    return float(errors.max()), where


def _tile_sums(values: Tensor, tiles: Tiling) -> Tensor:
    for axis, (_, step) in enumerate(tiles):
        moved = values.movedim(axis, -1)
        whole_tiles = pad(moved, (0, -moved.shape[-1] % step)).unflatten(-1, (-1, step))
        values = whole_tiles.sum(-1).movedim(-1, axis)
    return values
