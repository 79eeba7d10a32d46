"""The fused back end of `delta`: the base product and the delta in one FP32 accumulator.

One kernel makes `x·Aᵀ`. The other runs the base product and then, as further steps of the same
sum, the delta. `A`, `B` and `x·Aᵀ` each go in as a high and a low BF16 half, which keeps 16 bits
of them at the speed of the BF16 matrix units. The launch config follows from the shapes alone.
"""

import functools
from typing import Any

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import pad

from harness.kernels import ops
from harness.kernels.lazy import dense
from harness.kernels.ops.delta import Factors
from harness.kernels.ops.descriptors import is_hopper, launch_with_scratch

_PACK_BLOCK = 64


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


TILINGS = {
    "few": Tiling(16, 32, 256, 4, 4, down_rows=16, parts=8),
    "narrow": Tiling(64, 32, 128, 4, 4, down_rows=64, parts=1),
    "some": Tiling(64, 128, 128, 4, 4, down_rows=32, parts=4),
    "many": Tiling(128, 256, 64, 8, 3, down_rows=64, parts=2),
    "streamed": Tiling(128, 256, 64, 8, 3, down_rows=64, parts=1),
    # Other GPUs may have less than half of Hopper's shared memory.
    "compact": Tiling(64, 64, 64, 4, 3, down_rows=16, parts=4),
}


def tilings_for(device: torch.device) -> list[str]:
    """Those that `fused` may choose there, all of which the gate runs."""
    return [name for name in TILINGS if (name != "compact") == _describe(device)[0]]


def choose_tiling(x: Tensor, weight: Tensor) -> str:
    rows, columns = x.shape[0], weight.shape[0]
    if not _describe(x.device)[0]:
        return "compact"
    if rows <= 32 or columns <= 64:
        return "few" if rows < 8192 else "narrow"
    if rows * columns <= 2 << 20:
        return "some"
    # Streaming pays once each processor has two tiles or more.
    return "many" if rows * columns < 8 << 20 else "streamed"


def pack(factors: Factors, dtype: torch.dtype) -> list[Tensor]:
    """`A` and `B` by blocks of the rank: the high halves and then the low ones, twice in `B`."""
    block = _rank_block(factors.b.shape[-1])

    def halves(factor: Tensor, copies: int) -> Tensor:
        blocks = pad(factor, (0, -factor.shape[-1] % block)).unflatten(-1, (-1, block))
        high = blocks.bfloat16()
        return torch.stack([high, (blocks - high).bfloat16()] * copies, -2).flatten(-3).to(dtype)

    return [halves(factors.a.mT, 1).mT.contiguous(), halves(factors.b, 2).contiguous()]


def pack_in_one_launch(factors: Factors, dtype: torch.dtype) -> Factors:
    """The bits of `pack`, for factors that change at every step."""
    a, b = factors.a.contiguous(), factors.b.contiguous()
    (rank, depth), width, block = a.shape, len(b), _rank_block(len(a))
    blocks = _blocks(rank, block)
    packed_a = a.new_empty((2 * blocks * block, depth), dtype=dtype)
    packed_b = b.new_empty((width, 4 * blocks * block), dtype=dtype)
    ops.delta_triton.delta_pack[_blocks(max(depth, width), _PACK_BLOCK), blocks](
        a, b, packed_a, packed_b, rank, depth, width, block, _PACK_BLOCK
    )
    return Factors(packed_a, packed_b, factors.scale)


def fused(
    x: Tensor,
    weight: Tensor,
    packed: Factors | None,
    bias: Tensor | None,
    out: Tensor,
    tiling: str | None = None,
    source: Tensor | None = None,
    kept: Tensor | None = None,
) -> Tensor:
    """As `delta.composed`, with the factors from `pack`. The rows of `out` are contiguous.

    The delta reads `source` in place of `x`, as under dropout. `kept` is filled with
    `scale·x·Aᵀ`, for a backward.
    """
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return fused(x, weight, packed, bias, out, tiling, source, kept)
    tiling, weight = tiling or choose_tiling(x, weight), dense(weight)
    bias = None if bias is None else bias.contiguous()
    source = x if source is None else source
    described = (x, source, weight, out, *((packed.a,) if packed else ()))
    if tiling == "streamed" and all(map(_is_aligned, described)):
        halves = None if packed is None else _down_streamed(source, packed, kept)
        _streamed(x, halves, weight, packed, bias, out)
        return out
    tiling = "many" if tiling == "streamed" else tiling
    parts = _tiled(x, source, weight, packed, bias, out, tiling)
    if kept is not None and parts is not None:
        kept.copy_(parts[..., : kept.shape[1]].sum(0))
    return out


def _tiled(
    x: Tensor,
    source: Tensor,
    weight: Tensor,
    packed: Factors | None,
    bias: Tensor | None,
    out: Tensor,
    name: str,
) -> Tensor | None:
    """Gives the parts of `scale·x·Aᵀ`."""
    (rows, depth), width, tiling = x.shape, weight.shape[0], TILINGS[name]
    # The product needs `x·Aᵀ` only at its end, so on Hopper it starts while that is being made.
    overlap = name != "compact" and x.is_cuda and packed is not None
    low_rank = None if packed is None else _down(source, packed, tiling, overlap)
    described = name in ("some", "many") and _is_aligned(x) and _is_aligned(weight)
    _launch(
        "delta_product",
        (_blocks(rows, tiling.rows) * _blocks(width, tiling.columns),),
        *(x, weight, low_rank, packed.b if packed else None, bias, out),
        *(rows, width, depth, *x.stride(), *weight.stride(), out.stride(0)),
        *(_rank(packed), _rank_block(_rank(packed)), tiling.parts),
        *(tiling.rows, tiling.columns, tiling.depth, described, overlap),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=overlap,
    )
    return low_rank


def _down(x: Tensor, packed: Factors, tiling: Tiling, overlap: bool) -> Tensor:
    (rows, depth), rank, step = x.shape, _rank(packed), min(128, tiling.depth)
    low_rank = x.new_empty((tiling.parts, rows, rank), dtype=torch.float32)
    span = _blocks(depth, tiling.parts * step) * step
    _launch(
        "delta_down",
        (_blocks(rows, tiling.down_rows), tiling.parts, rank // _rank_block(rank)),
        *(x, packed.a, low_rank, rows, depth, span, *x.stride(), float(packed.scale)),
        *(rank, _rank_block(rank), tiling.down_rows, step, overlap),
        num_warps=4,
        num_stages=4,
    )
    return low_rank


def _streamed(
    x: Tensor,
    halves: Tensor | None,
    weight: Tensor,
    packed: Factors | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    (rows, depth), width, tiling = x.shape, weight.shape[0], TILINGS["streamed"]
    b = None if packed is None else packed.b
    tiles = _blocks(rows, tiling.rows) * _blocks(width, tiling.columns)
    _launch(
        "delta_product_streamed",
        (min(tiles, _describe(x.device)[1]),),
        *(x, weight, halves, b, bias, out, rows, width, depth),
        *(x.stride(0), weight.stride(0), out.stride(0)),
        *(_rank(packed), tiling.rows, tiling.columns, tiling.depth),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _down_streamed(x: Tensor, packed: Factors, kept: Tensor | None) -> Tensor:
    (rows, depth), rank, height, step = x.shape, _rank(packed), TILINGS["streamed"].down_rows, 128
    kept_sizes = (0, 0) if kept is None else (kept.stride(0), kept.shape[1])
    halves = x.new_empty((rows, 4 * rank))
    _launch(
        "delta_down_streamed",
        (_blocks(rows, height), rank // _rank_block(rank)),
        *(x, packed.a, halves, kept, rows, depth, x.stride(0), *kept_sizes, float(packed.scale)),
        *(rank, _rank_block(rank), height, step),
        num_warps=4,
        num_stages=6,
    )
    return halves


def _rank(packed: Factors | None) -> int:
    return 0 if packed is None else packed.a.shape[0] // 2


def _rank_block(rank: int) -> int:
    """The matrix units take no fewer than 16. With 32, `x` is read half as often."""
    return 16 if rank <= 16 else 32


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _is_aligned(tensor: Tensor) -> bool:
    """Hopper's copy engine moves whole 16-byte pieces of contiguous rows."""
    row, step = tensor.stride()
    whole = row * tensor.element_size() % 16 == 0 and tensor.data_ptr() % 16 == 0
    return step == 1 and row >= tensor.shape[1] and whole


def _launch(kernel: str, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    launch_with_scratch(getattr(ops.delta_triton, kernel), grid, *arguments, **options)


@functools.cache
def _describe(device: torch.device) -> tuple[bool, int]:
    """Whether it is a Hopper, and its processors. The interpreter stands in for a small one."""
    if device.type == "cpu":
        return True, 2
    return is_hopper(device), torch.cuda.get_device_properties(device).multi_processor_count
