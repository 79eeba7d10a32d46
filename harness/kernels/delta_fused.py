"""The fused back end of `delta`: the base product and the delta in one FP32 accumulator.

One kernel makes `x·Aᵀ`. The other runs the base product and then, as further steps of the same
sum, the delta. `A`, `B` and `x·Aᵀ` each go in as a high and a low BF16 half, which keeps 16 bits
of them at the speed of the BF16 matrix units. The launch config follows from the shapes alone.
"""

import functools
from importlib import import_module
from typing import Any

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import pad

from harness.kernels.delta import Factors

_RANK_BLOCK = 32
_HOPPER = 9


@frozen
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    down_rows: int
    parts: int
    """`x·Aᵀ` is summed in this many parts of the depth, so that few rows still fill the GPU."""


FEW = Tiling(16, 32, 256, 4, 4, down_rows=16, parts=8)
SOME = Tiling(64, 128, 128, 4, 4, down_rows=32, parts=4)
MANY = Tiling(128, 256, 64, 8, 3, down_rows=64, parts=1)
# Other GPUs have half of Hopper's shared memory or less.
PORTABLE = Tiling(64, 64, 64, 4, 3, down_rows=16, parts=4)


def choose_tiling(rows: int, columns: int, hopper: bool) -> Tiling:
    if not hopper:
        return PORTABLE
    if rows <= 32 or columns <= 64:
        return FEW
    return SOME if rows * columns < 2 << 20 else MANY


def pack(factors: Factors, dtype: torch.dtype) -> list[Tensor]:
    """`A` and `B` as stacked high and low halves, their rank padded with zeros to a whole block."""
    spare = -factors.a.shape[-2] % _RANK_BLOCK
    packed = []
    for factor in (pad(factors.a, (0, 0, 0, spare)), pad(factors.b, (0, spare))):
        high = factor.bfloat16()
        halves = torch.stack([high, (factor - high).bfloat16()], dim=-3)
        packed.append(halves.to(dtype).contiguous())
    return packed


def fused(
    x: Tensor, weight: Tensor, packed: Factors | None, bias: Tensor | None, out: Tensor
) -> Tensor:
    """As `delta.composed`, with the factors from `pack`. The rows of `out` are contiguous."""
    if x.is_cuda and x.device.index != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return fused(x, weight, packed, bias, out)
    (rows, depth), width = x.shape, len(weight)
    hopper, processors = _describe(x.device)
    tiling = choose_tiling(rows, width, hopper)
    # The product needs `x·Aᵀ` only at its end, so on Hopper it starts while that is being made.
    overlap = hopper and x.is_cuda and packed is not None
    low_rank = None if packed is None else _down(x, packed, tiling, overlap)
    described = hopper and tiling is not FEW and _is_aligned(x) and _is_aligned(weight)
    tiles = _blocks(rows, tiling.rows) * _blocks(width, tiling.columns)
    _kernels().delta_product[(tiles if tiling is not MANY else min(tiles, processors),)](
        _descriptor(x, tiling.rows, tiling.depth) if described else x,
        _descriptor(weight, tiling.columns, tiling.depth) if described else weight,
        low_rank,
        None if packed is None else packed.b,
        None if bias is None else bias.contiguous(),
        out,
        *(rows, width, depth, *x.stride(), *weight.stride(), out.stride(0)),
        *(0 if packed is None else packed.b.shape[-1], _RANK_BLOCK, tiling.parts),
        *(tiling.rows, tiling.columns, tiling.depth, described, overlap),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=overlap,
    )
    return out


def _down(x: Tensor, packed: Factors, tiling: Tiling, overlap: bool) -> Tensor:
    (rows, depth), rank, step = x.shape, packed.a.shape[1], 128
    low_rank = x.new_empty((tiling.parts, rows, rank), dtype=torch.float32)
    span = _blocks(depth, tiling.parts * step) * step
    _kernels().delta_down[(_blocks(rows, tiling.down_rows), tiling.parts, rank // _RANK_BLOCK)](
        *(x, packed.a, low_rank, rows, depth, span, *x.stride(), float(packed.scale)),
        *(rank, _RANK_BLOCK, tiling.down_rows, step, overlap),
        num_warps=4,
        num_stages=4,
    )
    return low_rank


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _is_aligned(tensor: Tensor) -> bool:
    """Hopper's copy engine moves whole 16-byte pieces of contiguous rows."""
    row, step = tensor.stride()
    whole = row * tensor.element_size() % 16 == 0 and tensor.data_ptr() % 16 == 0
    return step == 1 and row >= tensor.shape[1] and whole


def _descriptor(tensor: Tensor, *block: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block))


@functools.cache
def _describe(device: torch.device) -> tuple[bool, int]:
    """Whether it is a Hopper, and its processors. The interpreter stands in for a small one."""
    if device.type == "cpu":
        return True, 2
    properties = torch.cuda.get_device_properties(device)
    return properties.major == _HOPPER, properties.multi_processor_count


@functools.cache
def _kernels() -> Any:
    return import_module("harness.kernels.delta_triton")
