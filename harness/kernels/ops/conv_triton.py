"""The Triton kernels behind `conv_fused`. Importing this module imports Triton.

`taps` is (WINDOW, channels), oldest first. `positions` holds each token's place in its own row.
"""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _tile(width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    across = tl.cdiv(width, BLOCK_N)
    m = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    return m, tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _tap(pointers, inside, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Read as a whole tile: a single row would be shared out through memory, behind a barrier."""
    return tl.load(tl.broadcast_to(pointers, BLOCK_M, BLOCK_N), inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def conv_window(
    x, taps, bias, positions, dy, out, rows, width, first, channels, x_row, dy_row, out_row,
    WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """For `width` channels from `first`: SiLU of the window's sum, or with `dy` its gradient."""
    m, c = _tile(width, BLOCK_M, BLOCK_N)
    place = tl.load(positions + m, m < rows, 0)[:, None]
    m, c = m[:, None], c[None, :]
    inside = (m < rows) & (c < width)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for lag in tl.static_range(WINDOW):
        tap = _tap(taps + (WINDOW - 1 - lag) * channels + first + c, c < width, BLOCK_M, BLOCK_N)
        seen = inside & (place >= lag) & (m >= lag)
        value = tl.load(x + (m - lag) * x_row + first + c, seen, 0.0)
        total += value.to(tl.float32) * tap
    if bias is not None:
        total += _tap(bias + first + c, c < width, BLOCK_M, BLOCK_N)
    opening = tl.sigmoid(total)
    if dy is None:
        result = total * opening
    else:
        back = tl.load(dy + m * dy_row + c, inside, 0.0).to(tl.float32)
        result = back * opening * (1 + total * (1 - opening))
    tl.store(out + m * out_row + c, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def conv_spread(
    dsum, taps, positions, dx, rows, channels,
    WINDOW: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Each token gathers from the later sums that it was part of, so no addition is atomic."""
    token, c = _tile(channels, BLOCK_M, BLOCK_N)
    m, c = token[:, None], c[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for lag in tl.static_range(WINDOW):
        tap = _tap(taps + (WINDOW - 1 - lag) * channels + c, c < channels, BLOCK_M, BLOCK_N)
        seen = tl.load(positions + token + lag, token + lag < rows, -1)[:, None] >= lag
        value = tl.load(dsum + (m + lag) * channels + c, seen & (c < channels), 0.0)
        total += value.to(tl.float32) * tap
    tl.store(dx + m * channels + c, total.to(dx.dtype.element_ty), (m < rows) & (c < channels))
