"""The Triton kernels behind `delta_fused`. Importing this module imports Triton."""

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
    """`low_rank[part] = scale·x·Aᵀ` over one span of the depth. `a` is (2, RANK, depth)."""
    if OVERLAP:
        gdc_launch_dependents()
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    part = tl.program_id(1)
    r = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)
    high = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    low = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for start in range(0, span, BLOCK_K):
        k = part * span + start + tl.arange(0, BLOCK_K)
        inside = (m[:, None] < rows) & (k[None, :] < depth)
        x_tile = tl.load(x + m[:, None] * x_row + k[None, :].to(tl.int64) * x_step, inside, 0.0)
        a_tile = a + r[None, :] * depth + k[:, None]
        high = tl.dot(x_tile, tl.load(a_tile, k[:, None] < depth, 0.0), high)
        low = tl.dot(x_tile, tl.load(a_tile + RANK * depth, k[:, None] < depth, 0.0), low)
    target = low_rank + (part * rows + m[:, None]) * RANK + r[None, :]
    tl.store(target, (high + low) * scale, m[:, None] < rows)


@triton.jit
def _high_half(value):
    """The nearest BF16 value, in FP32. By bits, as the interpreter has no BF16."""
    bits = value.to(tl.int32, bitcast=True)
    return ((bits + 0x8000) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _add_delta(
    total, low_rank, b, m, n, rows, width,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Three BF16 products stand for the FP32 one; low times low is below 2⁻¹⁶ of it."""
    for start in tl.static_range(0, RANK, BLOCK_R):
        r = start + tl.arange(0, BLOCK_R)
        source = low_rank + m[:, None] * RANK + r[None, :]
        value = tl.load(source, m[:, None] < rows, 0.0)
        for part in tl.static_range(1, PARTS):
            value += tl.load(source + part * rows * RANK, m[:, None] < rows, 0.0)
        b_tile = b + n[None, :] * RANK + r[:, None]
        b_high = tl.load(b_tile, n[None, :] < width, 0.0)
        b_low = tl.load(b_tile + width * RANK, n[None, :] < width, 0.0)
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
    """`out = x·Wᵀ + low_rank·Bᵀ + bias` in one accumulator. `b` is (2, width, RANK)."""
    down, across = tl.cdiv(rows, BLOCK_M), tl.cdiv(width, BLOCK_N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0)):
        # Tiles go down a band of eight before they go across, so that neighbours share the cache.
        first, within = tile // (8 * across) * 8, tile % (8 * across)
        height = tl.minimum(down - first, 8)
        top, left = (first + within % height) * BLOCK_M, within // height * BLOCK_N
        m = top.to(tl.int64) + tl.arange(0, BLOCK_M)
        n = left.to(tl.int64) + tl.arange(0, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, depth, BLOCK_K):
            if DESCRIPTORS:
                x_tile = x.load([top, start])
                w_tile = w.load([left, start]).T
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
