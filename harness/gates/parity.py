"""Does a kernel compute what its reference does, forward and backward?"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from attrs import evolve, frozen
from torch import Tensor
from torch.nn.functional import pad

from harness.errors import UsageError
from harness.gates.engine import execution
from harness.gates.engine.execution import Function, Inputs, Layout, Tensors, Workload
from harness.gates.engine.report import Figure, Report, fault

_BLOCK = 64
_LONGEST_SPLIT_BY_INDEX = 32
_SMALLEST_SCALE = 0.05

Tiling = list[tuple[str | None, int]]
"""For each axis, what a position along it is called, and the length of a tile."""


@frozen
class Limits:
    """A bound is a multiple of the error of plain PyTorch, kept between a floor and a ceiling."""

    multiple: int
    floor: float
    ceiling: float


LIMITS = {
    torch.float64: Limits(1, 1e-10, 1e-10),
    torch.float32: Limits(8, 1e-5, 5e-4),
    torch.float16: Limits(4, 2e-3, 1e-2),
    torch.bfloat16: Limits(4, 1.5e-2, 8e-2),
}


def check_parity(
    kernel: Function,
    reference: Function,
    inputs: Inputs,
    *,
    baseline: Function | None = None,
    axes: Mapping[str, str] | None = None,
    chunk: int = 64,
    outputs: Sequence[str] = (),
    backward: bool = True,
    gradient_layouts: Sequence[Layout] = ("dense", "sliced", "transposed"),
    zero: Collection[str] = (),
) -> Report:
    """Compare every output and gradient with the reference in float64, or raise `GateFailed`.

    Both functions take `inputs` as keywords. docs/reference/python-api.md describes the options.
    """
    if kernel is reference or kernel is baseline:
        raise UsageError("the kernel is its own reference or baseline, so it could never fail")
    dtype = _narrowest_type(inputs)

    def run(function: Function, dtype: torch.dtype | None, layout: Layout = "dense") -> Tensors:
        work = Workload(function, inputs, tuple(outputs), backward)
        return execution.run_function(work, layout, dtype)

    expected = run(reference, torch.float64)
    if unknown := sorted({*(axes or ()), *zero} - {*expected, *inputs}):
        raise UsageError(f"{unknown[0]} is no input, output or gradient of the reference")
    # A recurrence that rounds to 16 bits at every step would excuse almost any kernel.
    wide = torch.promote_types(dtype, torch.float32)
    plain = run(baseline, None) if baseline else run(reference, wide)
    judge = _Judge(expected, plain, LIMITS[dtype], axes or {}, chunk, zero)
    figures = []
    for layout in gradient_layouts if backward else ("dense",):
        with execution.fresh_memory_as_nan():
            found = run(kernel, None, layout)
        for figure in judge.figures(found):
            is_gradient = figure.tensor.startswith("d") and figure.tensor[1:] in inputs
            if layout != "dense" and is_gradient and not figure.detail:
                figure = evolve(figure, detail=f"{layout}, non-contiguous output gradient")
            if figure not in figures:
                figures.append(figure)
    return Report(figures).required()


@frozen
class _Judge:
    expected: Tensors
    plain: Tensors
    limits: Limits
    axes: Mapping[str, str]
    chunk: int
    zero: Collection[str]

    def figures(self, found: Tensors) -> Iterator[Figure]:
        for name in self.expected | found:
            expected, tensor = self.expected.get(name), found.get(name)
            if expected is None:
                yield fault(name, "the reference gives none, so it cannot be checked")
            elif tensor is None:
                yield fault(name, "the kernel gives none")
            elif tensor.shape != expected.shape:
                yield fault(name, f"shape {tuple(tensor.shape)}, not {tuple(expected.shape)}")
            else:
                yield self._measure(name, tensor, expected.double().to(tensor.device))

    def _measure(self, name: str, found: Tensor, expected: Tensor) -> Figure:
        if not expected.isfinite().all():
            return fault(name, "the reference is not finite")
        if expected.numel() == 0 or (name not in self.zero and not expected.any()):
            return fault(name, "the reference is empty or all zero, which would prove nothing")
        scale = float(expected.square().mean().sqrt())
        if name in self.zero:
            if scale > self.limits.floor:
                return fault(name, "it is declared zero, but the reference is not")
            scale = 1.0
        found, expected = torch.atleast_1d(found), torch.atleast_1d(expected)
        axes = self.axes.get(name) or (self.axes.get(name[1:]) if name.startswith("d") else None)
        tiles = tiling(expected.shape, axes, self.chunk)
        error, where = worst_tile(found, expected, tiles, scale)
        bound, plain = self.limits.floor, self.plain.get(name)
        if plain is not None and name not in self.zero:
            usual, _ = worst_tile(plain.to(found.device).view_as(found), expected, tiles, scale)
            if usual < torch.inf:
                bound = min(max(bound, self.limits.multiple * usual), self.limits.ceiling)
        return Figure(name, "relative error", error, bound, where)


def _narrowest_type(inputs: Inputs) -> torch.dtype:
    if not isinstance(inputs, Mapping):
        raise UsageError("inputs must map argument names to tensors")
    types = {tensor.dtype for tensor in execution.floating(inputs).values()}
    if not types or not types <= LIMITS.keys():
        raise UsageError(f"the inputs need a tensor of, and no other float than, {list(LIMITS)}")
    return max(types, key=lambda dtype: LIMITS[dtype].floor)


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

    By tile, so that one bad head or chunk is not averaged away. A tile of small values is measured
    against a share of `scale`, the whole tensor's RMS. The fewer its elements, the larger that
    share: a lone element may be near zero by chance.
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
