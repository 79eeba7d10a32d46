"""The Triton kernels behind `pointwise`. Importing this module imports Triton.

Each works in FP32 and rounds once. A program owns whole rows, so no sum depends on an order.
"""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _read(pointers, inside):
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _write(pointers, value, inside):
    tl.store(pointers, value.to(pointers.dtype.element_ty), inside)


@triton.jit
def _partner(pointers, present, c, HALF: tl.constexpr):
    """The channel that each one is rotated with, or zero past the rotated ones."""
    ahead = _read(pointers + HALF, present & (c < HALF))
    return ahead + _read(pointers - HALF, present & (c >= HALF) & (c < 2 * HALF))


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    x, weight, gate, cos, sin, branch, stream, out, rows, heads, x_row, gate_row, epsilon,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    c = tl.arange(0, BLOCK_N)[None, :]
    inside = (m < rows) & (c < WIDTH)
    value = _read(x + m * x_row + c, inside)
    if branch is not None:
        # The norm is of the sum as it is stored, for that is what the backward reads.
        value = (value + _read(branch + m * WIDTH + c, inside)).to(stream.dtype.element_ty)
        _write(stream + m * WIDTH + c, value, inside)
        value = value.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + epsilon)
    gain = _read(weight + c, c < WIDTH)
    if gate is not None:
        z = _read(gate + m * gate_row + c, inside)
        value *= gain * z * tl.sigmoid(z)
    else:
        value *= 1 + gain
    if cos is not None:
        turned = (m < rows) & (c < 2 * HALF)
        angle = m // heads * (2 * HALF) + c
        other = _partner(x + m * x_row + c, m < rows, c, HALF)
        other *= 1 + _partner(weight + c, c < WIDTH, c, HALF)
        other = tl.where(c < HALF, -other, other) * _read(sin + angle, turned)
        value = tl.where(turned, value * _read(cos + angle, turned) + other, value)
    _write(out + m * WIDTH + c, value * inverse, inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    x, weight, gate, cos, sin, dstream, dy, dx, dgate, rows, heads, x_row, gate_row, dy_row,
    epsilon, WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    c = tl.arange(0, BLOCK_N)[None, :]
    inside = (m < rows) & (c < WIDTH)
    value = _read(x + m * x_row + c, inside)
    inverse = tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + epsilon)
    unit = value * inverse
    back = _read(dy + m * dy_row + c, inside)
    if cos is not None:
        turned = (m < rows) & (c < 2 * HALF)
        angle = m // heads * (2 * HALF) + c
        other = _partner(dy + m * dy_row + c, m < rows, c, HALF)
        other = tl.where(c < HALF, other, -other) * _partner(sin + angle, m < rows, c, HALF)
        back = tl.where(turned, back * _read(cos + angle, turned) + other, back)
    gain = _read(weight + c, c < WIDTH)
    if gate is not None:
        z = _read(gate + m * gate_row + c, inside)
        opening = tl.sigmoid(z)
        back *= gain * opening
        _write(dgate + m * WIDTH + c, back * unit * (1 + z * (1 - opening)), inside)
        back *= z
    else:
        back *= 1 + gain
    along = tl.sum(back * unit, 1)[:, None] / WIDTH
    back = (back - unit * along) * inverse
    if dstream is not None:
        back += _read(dstream + m * WIDTH + c, inside)
    _write(dx + m * WIDTH + c, back, inside)


@triton.jit
def _glu_tile(rows, width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    across = tl.cdiv(width, BLOCK_N)
    m = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    c = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return m, c, (m < rows) & (c < width)


@triton.jit(do_not_specialize=["rows"])
def glu_forward(
    gate, x, out, rows, width, gate_row, x_row,
    SILU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    m, c, inside = _glu_tile(rows, width, BLOCK_M, BLOCK_N)
    z = _read(gate + m * gate_row + c, inside)
    value = _read(x + m * x_row + c, inside) * tl.sigmoid(z)
    if SILU:
        value *= z
    _write(out + m * width + c, value, inside)


@triton.jit(do_not_specialize=["rows"])
def glu_backward(
    gate, x, dy, dgate, dx, rows, width, gate_row, x_row, dy_row,
    SILU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    m, c, inside = _glu_tile(rows, width, BLOCK_M, BLOCK_N)
    z, value = _read(gate + m * gate_row + c, inside), _read(x + m * x_row + c, inside)
    opening = tl.sigmoid(z)
    back = _read(dy + m * dy_row + c, inside) * opening
    if SILU:
        _write(dgate + m * width + c, back * value * (1 + z * (1 - opening)), inside)
        back *= z
    else:
        _write(dgate + m * width + c, back * value * (1 - opening), inside)
    _write(dx + m * width + c, back, inside)
