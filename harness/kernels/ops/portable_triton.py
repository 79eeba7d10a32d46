"""The Triton kernels behind `portable.fused`. Importing this module imports Triton.

Each gives the bits of the PyTorch function that it stands for, so it must be launched with
`enable_fp_fusion=False`.
"""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _offsets(starts, inside, depth, step, bits, BLOCK_K: tl.constexpr):
    """For each row of terms, the number that rounds them onto their grid when it is added."""
    k = tl.arange(0, BLOCK_K)[None, :]
    top = tl.zeros((starts.shape[0], BLOCK_K), tl.int32)
    for first in range(0, depth, BLOCK_K):
        x = tl.load(starts + (first + k).to(tl.int64) * step, inside & (first + k < depth), 0.0)
        # Magnitudes are in the order of their bits, with NaN above all.
        top = tl.maximum(top, x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    wide = tl.max(top, 1, keep_dims=True).to(tl.float32, bitcast=True).to(tl.float64)
    exponent = tl.minimum(wide.to(tl.int64, bitcast=True) >> 52, 1023 + 900) + (53 - bits)
    return ((2 * exponent + 1) << 51).to(tl.float64, bitcast=True)


@triton.jit
def _terms(starts, inside, first, depth, step, offsets, BLOCK_K: tl.constexpr):
    k = first + tl.arange(0, BLOCK_K)[None, :]
    x = tl.load(starts + k.to(tl.int64) * step, inside & (k < depth), 0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32).to(tl.float64) + offsets - offsets
    return x


@triton.jit(do_not_specialize=["bits"])
def portable_grid(
    x, out, rows, depth, bits, x_batch, x_row, x_step, out_row, out_step,
    SUMMED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each row of (batch, rows, depth) on its grid, or else its sum."""
    across, program = tl.cdiv(rows, BLOCK_M), tl.program_id(0).to(tl.int64)
    batch, m = program // across, program % across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    starts, inside = x + batch * x_batch + m * x_row, m < rows
    offsets = _offsets(starts, inside, depth, x_step, bits, BLOCK_K)
    sums = tl.zeros((BLOCK_M, BLOCK_K), tl.float64)
    for first in range(0, depth, BLOCK_K):
        terms = _terms(starts, inside, first, depth, x_step, offsets, BLOCK_K)
        if SUMMED:
            sums += terms
        else:
            k = first + tl.arange(0, BLOCK_K)[None, :]
            places = batch * rows * depth + m * out_row + k.to(tl.int64) * out_step
            tl.store(out + places, terms, inside & (k < depth))
    if SUMMED:
        total = tl.sum(sums, 1, keep_dims=True).to(tl.float32)
        tl.store(out + batch * rows + m, total + 0.0, inside)


@triton.jit(do_not_specialize=["bits"])
def portable_product(
    a, b, plus, out, rows, columns, depth, bits, a_batch, a_row, a_step, b_batch, b_step, b_column,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """It rounds its own tiles, so no operand is written in float64. `plus` is laid out as `out`."""
    down, across = tl.cdiv(rows, BLOCK_M), tl.cdiv(columns, BLOCK_N)
    program = tl.program_id(0).to(tl.int64)
    batch = program // (down * across)
    m = program // across % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = program % across * BLOCK_N + tl.arange(0, BLOCK_N)
    lefts, has_left = a + batch * a_batch + m * a_row, m < rows
    rights, has_right = b + batch * b_batch + n[:, None] * b_column, n[:, None] < columns
    left_offsets, right_offsets = 0.0, 0.0
    if a.dtype.element_ty != tl.float64:
        left_offsets = _offsets(lefts, has_left, depth, a_step, bits, BLOCK_K)
    if b.dtype.element_ty != tl.float64:
        right_offsets = _offsets(rights, has_right, depth, b_step, bits, BLOCK_K)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float64)
    for first in range(0, depth, BLOCK_K):
        left = _terms(lefts, has_left, first, depth, a_step, left_offsets, BLOCK_K)
        right = _terms(rights, has_right, first, depth, b_step, right_offsets, BLOCK_K)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee", out_dtype=tl.float64)
    places, inside = (batch * rows + m) * columns + n[None, :], has_left & (n[None, :] < columns)
    if plus is not None:
        sums = sums.to(plus.dtype.element_ty) + tl.load(plus + places, inside)
    tl.store(out + places, sums.to(tl.float32) + 0.0, inside)


@triton.jit(do_not_specialize=["size"])
def portable_inverse(lower, out, size, BLOCK: tl.constexpr):
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    starts = (tl.program_id(0).to(tl.int64) * size + i) * size
    x = (i == j).to(tl.float32)
    for known in range(size - 1):
        # Picked as integers, which keeps the sign of a zero.
        row = tl.sum(tl.where(i == known, x.to(tl.int32, bitcast=True), 0), 0, keep_dims=True)
        step = tl.load(lower + starts + known, i < size, 0.0) * row.to(tl.float32, bitcast=True)
        x = tl.where((i > known) & (j <= known), x - step, x)
    tl.store(out + starts + j, x, (i < size) & (j < size))


@triton.jit(do_not_specialize=["rows", "length"])
def portable_window(
    x, taps, out, rows, length, channels,
    WINDOW: tl.constexpr, BACKWARD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    across, program = tl.cdiv(channels, BLOCK_N), tl.program_id(0).to(tl.int64)
    m = program // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    c = program % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside, place = (m < rows) & (c < channels), m % length
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for lag in tl.static_range(WINDOW):
        shift = lag if BACKWARD else -lag
        seen = inside & (place + shift >= 0) & (place + shift < length)
        tap = tl.load(taps + lag * channels + c, c < channels)
        term = tl.load(x + (m + shift) * channels + c, seen) * tap
        sums = term if lag == 0 else tl.where(seen, sums + term, sums)
    tl.store(out + m * channels + c, sums, inside)


@triton.jit
def _exp(x):
    rest = tl.where(x < -88.0, -88.0, tl.where(x > 89.0, 89.0, x))
    exponent = rest * 1.4426950408889634 + 12582912.0 - 12582912.0  # 1.5 · 2²³ rounds it
    rest = rest - exponent * (355 / 512) - exponent * (0.6931471805599453 - 355 / 512)
    value = (((rest * (1 / 5040) + 1 / 720) * rest + 1 / 120) * rest + 1 / 24) * rest + 1 / 6
    value = ((value * rest + 0.5) * rest + 1.0) * rest + 1.0
    return value * ((exponent.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["count"])
def portable_pointwise(x, dy, out, count, NAME: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * BLOCK
    places = first + tl.arange(0, BLOCK)
    inside = places < count
    value, one = tl.load(x + places, inside, 1.0), tl.full((BLOCK,), 1.0, tl.float32)
    if NAME == "exp":
        result = _exp(value)
    elif NAME == "silu":
        result = tl.div_rn(value, _exp(-value) + 1.0)
    else:
        result = tl.div_rn(one, _exp(-value) + 1.0)
        if NAME == "silu_backward":
            result = ((1.0 - result) * value + 1.0) * result * tl.load(dy + places, inside)
    tl.store(out + places, result, inside)
