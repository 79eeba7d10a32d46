"""The Triton kernels behind `delta_fused`. Importing this module imports Triton.

`a` is (2·RANK, depth): a block of high halves, then their low ones. `b` is (width, 4·RANK), with
each such pair of blocks twice.
"""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit(do_not_specialize=["rows"])
def delta_down(
    x, a, low_rank, rows, depth, span, x_row, x_step, scale,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """`low_rank[part] = scale·x·Aᵀ` over one span of the depth."""
    if OVERLAP:
        gdc_launch_dependents()
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    part = tl.program_id(1)
    block, r = tl.program_id(2) * BLOCK_R, tl.arange(0, BLOCK_R)
    high = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    low = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for start in range(0, span, BLOCK_K):
        k = part * span + start + tl.arange(0, BLOCK_K)
        inside = (m[:, None] < rows) & (k[None, :] < depth)
        x_tile = tl.load(x + m[:, None] * x_row + k[None, :].to(tl.int64) * x_step, inside, 0.0)
        a_tile = a + (2 * block + r[None, :]) * depth + k[:, None]
        high = tl.dot(x_tile, tl.load(a_tile, k[:, None] < depth, 0.0), high)
        low = tl.dot(x_tile, tl.load(a_tile + BLOCK_R * depth, k[:, None] < depth, 0.0), low)
    target = low_rank + (part * rows + m[:, None]) * RANK + block + r[None, :]
    tl.store(target, (high + low) * scale, m[:, None] < rows)


@triton.jit
def _high_half(value):
    """The nearest BF16 value, in FP32. By bits, as the interpreter has no BF16."""
    bits = value.to(tl.int32, bitcast=True)
    return ((bits + 0x8000) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _described(matrix, rows, columns, stride, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """For Hopper's copy engine. Made here, as making one on the host doubles a launch's cost."""
    return tl.make_tensor_descriptor(matrix, [rows, columns], [stride, 1], [HEIGHT, WIDTH])


@triton.jit
def _corner(tile, rows, width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Tiles go down a band of eight before they go across, so that neighbours share the cache."""
    in_band = 8 * tl.cdiv(width, BLOCK_N)
    first, within = tile // in_band * 8, tile % in_band
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - first, 8)
    return (first + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def _add_delta(
    total, low_rank, b, m, n, rows, width,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Three BF16 products stand for the FP32 one; low times low is below 2⁻¹⁶ of it."""
    for start in tl.range(0, RANK, BLOCK_R, num_stages=1):
        r = start + tl.arange(0, BLOCK_R)
        source = low_rank + m[:, None] * RANK + r[None, :]
        value = tl.load(source, m[:, None] < rows, 0.0)
        for part in tl.static_range(1, PARTS):
            value += tl.load(source + part * rows * RANK, m[:, None] < rows, 0.0)
        b_tile = b + n[None, :] * (4 * RANK) + 3 * start + r[:, None]
        b_high = tl.load(b_tile, n[None, :] < width, 0.0)
        b_low = tl.load(b_tile + BLOCK_R, n[None, :] < width, 0.0)
        high = _high_half(value)
        total = tl.dot((value - high).to(b_high.dtype), b_high, total)
        total = tl.dot(high.to(b_high.dtype), b_low, total)
        total = tl.dot(high.to(b_high.dtype), b_high, total)
    return total


@triton.jit(do_not_specialize=["rows"])
def delta_product(
    x, w, low_rank, b, bias, out, rows, width, depth, x_row, x_step, w_row, w_step, out_row,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    DESCRIPTORS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`out = x·Wᵀ + low_rank·Bᵀ + bias` in one accumulator."""
    top, left = _corner(tl.program_id(0), rows, width, BLOCK_M, BLOCK_N)
    m = top.to(tl.int64) + tl.arange(0, BLOCK_M)
    n = left.to(tl.int64) + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if DESCRIPTORS:
        x_tiles = _described(x, rows, depth, x_row, BLOCK_M, BLOCK_K)
        w_tiles = _described(w, width, depth, w_row, BLOCK_N, BLOCK_K)
    for start in range(0, depth, BLOCK_K):
        if DESCRIPTORS:
            x_tile = x_tiles.load([top, start])
            w_tile = w_tiles.load([left, start]).T
        else:
            k = start + tl.arange(0, BLOCK_K).to(tl.int64)
            x_inside = (m[:, None] < rows) & (k[None, :] < depth)
            w_inside = (n[None, :] < width) & (k[:, None] < depth)
            x_tile = tl.load(x + m[:, None] * x_row + k[None, :] * x_step, x_inside, 0.0)
            w_tile = tl.load(w + n[None, :] * w_row + k[:, None] * w_step, w_inside, 0.0)
        total = tl.dot(x_tile, w_tile, total)
    if OVERLAP:
        gdc_wait()
    if RANK > 0:
        total = _add_delta(total, low_rank, b, m, n, rows, width, RANK, BLOCK_R, PARTS)
    if bias is not None:
        total += tl.load(bias + n, n < width, 0.0).to(tl.float32)[None, :]
    inside = (m[:, None] < rows) & (n[None, :] < width)
    tl.store(out + m[:, None] * out_row + n[None, :], total.to(out.dtype.element_ty), inside)


@triton.jit(
    do_not_specialize=["rows", "kept_row", "kept_rank"], do_not_specialize_on_alignment=["kept"]
)
def delta_down_streamed(
    x, a, halves, kept, rows, depth, x_row, kept_row, kept_rank, scale,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`scale·x·Aᵀ` as (rows, 4·RANK): high, high, low, low, to meet `b`'s high and low twice."""
    top, block = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_R
    x_tiles = _described(x, rows, depth, x_row, BLOCK_M, BLOCK_K)
    a_tiles = _described(a, 2 * RANK, depth, depth, 2 * BLOCK_R, BLOCK_K)
    both = tl.zeros((BLOCK_M, 2 * BLOCK_R), tl.float32)
    for start in range(0, depth, BLOCK_K):
        both = tl.dot(x_tiles.load([top, start]), a_tiles.load([2 * block, start]).T, both)
    value = tl.sum(tl.reshape(both, (BLOCK_M, 2, BLOCK_R)), 1) * scale
    high = _high_half(value)
    m, r = top.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_R)[None, :]
    target = halves + m * (4 * RANK) + 4 * block + r
    for copy in tl.static_range(4):
        half = high if copy < 2 else value - high
        tl.store(target + copy * BLOCK_R, half.to(halves.dtype.element_ty), m < rows)
    if kept is not None:
        wanted = (m < rows) & (block + r < kept_rank)
        tl.store(kept + m * kept_row + block + r, value.to(kept.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=["rows"])
def delta_product_streamed(
    x, w, halves, b, bias, out, rows, width, depth, x_row, w_row, out_row,
    RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """As `delta_product`, with the delta as further steps of one pipeline that never drains."""
    tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(width, BLOCK_N)
    x_tiles = _described(x, rows, depth, x_row, BLOCK_M, BLOCK_K)
    w_tiles = _described(w, width, depth, w_row, BLOCK_N, BLOCK_K)
    # A tile of output waits in shared memory, which has room for half of one in FP32.
    IS_WIDE: tl.constexpr = out.dtype.element_ty == tl.float32
    out_tiles = _described(out, rows, width, out_row, BLOCK_M, BLOCK_N // 2 if IS_WIDE else BLOCK_N)
    if RANK > 0:
        halves_tiles = _described(halves, rows, 4 * RANK, 4 * RANK, BLOCK_M, BLOCK_K)
        b_tiles = _described(b, width, 4 * RANK, 4 * RANK, BLOCK_N, BLOCK_K)
    else:
        halves_tiles, b_tiles = x_tiles, w_tiles
    base_steps = tl.cdiv(depth, BLOCK_K)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = _corner(tile, rows, width, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(base_steps + 4 * RANK // BLOCK_K):
            if step < base_steps:
                first, second, along = x_tiles, w_tiles, step * BLOCK_K
            else:
                first, second, along = halves_tiles, b_tiles, (step - base_steps) * BLOCK_K
            total = tl.dot(first.load([top, along]), second.load([left, along]).T, total)
        if bias is not None:
            n = left + tl.arange(0, BLOCK_N)
            total += tl.load(bias + n, n < width, 0.0).to(tl.float32)[None, :]
        if IS_WIDE:
            near, far = tl.split(tl.permute(tl.reshape(total, BLOCK_M, 2, BLOCK_N // 2), 0, 2, 1))
            out_tiles.store([top, left], near)
            out_tiles.store([top, left + BLOCK_N // 2], far)
        else:
            out_tiles.store([top, left], total.to(out.dtype.element_ty))


@triton.jit
def _even_half(value):
    """As `_high_half`, with ties to even and NaN kept, as torch rounds."""
    bits = value.to(tl.int32, bitcast=True)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return tl.where(value == value, rounded, value)


@triton.jit
def _pack_tile(source, present, target, inside, to_low):
    value = tl.load(source, present, 0.0)
    high = _even_half(value)
    tl.store(target, high.to(target.dtype.element_ty), inside)
    tl.store(target + to_low, _even_half(value - high).to(target.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rank", "depth", "width"], do_not_specialize_on_alignment=["a", "b"])
def delta_pack(
    a, b, packed_a, packed_b, rank, depth, width, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr
):
    """From contiguous FP32 factors, (rank, depth) and (width, rank)."""
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    block = tl.program_id(1) * BLOCK_R
    r = block + tl.arange(0, BLOCK_R)[None, :]
    in_a, in_b = n < depth, n < width
    to_a = packed_a + (block + r) * depth + n
    _pack_tile(a + r * depth + n, in_a & (r < rank), to_a, in_a, BLOCK_R * depth)
    to_b = packed_b + n * (4 * BLOCK_R * tl.num_programs(1)) + 3 * block + r
    for copy in tl.static_range(2):
        _pack_tile(b + n * rank + r, in_b & (r < rank), to_b + 2 * copy * BLOCK_R, in_b, BLOCK_R)
