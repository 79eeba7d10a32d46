"""The Triton kernels behind `lora`'s backward. Importing this module imports Triton."""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["b"])
def lora_backward(
    dy, b, low, dlow, db, rows, width, dy_row, scale, RANK: tl.constexpr, LOW_ROW: tl.constexpr,
    BLOCK_R: tl.constexpr, SPAN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Of one part of `dy`, its terms of `dlow = scale·dy·B` and of `db = dyᵀ·low`."""
    across, down = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    n, r = across * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_R)[None, :]
    in_b = (n[:, None] < width) & (r < RANK)
    factor = tl.load(b + n[:, None] * RANK + r, in_b, 0.0).to(dy.dtype.element_ty)
    total = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for start in range(0, tl.minimum(SPAN, rows - tl.program_id(1) * SPAN), BLOCK_M):
        m = (down * SPAN + start + tl.arange(0, BLOCK_M))[:, None]
        in_low = (m < rows) & (r < RANK)
        tile = tl.load(dy + m * dy_row + n[None, :], (m < rows) & (n[None, :] < width), 0.0)
        total = tl.dot(tile.T, tl.load(low + m * LOW_ROW + r, in_low, 0.0), total)
        tl.store(dlow + (across * rows + m) * RANK + r, tl.dot(tile, factor) * scale, in_low)
    tl.store(db + (down * width + n[:, None]) * RANK + r, total, in_b)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["a"])
def lora_glu_backward(
    gate, x, dlow, a, dx, dgate, da, rows, width, gate_row, x_row, RANK: tl.constexpr,
    BLOCK_R: tl.constexpr, SPAN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Through a delta's `A`, and then through its input `x·silu(gate)`, which is made again here.

    `dx` arrives with the base layer's gradient for that input. `da` gets one term for each span.
    """
    across, down = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    n, r = (across * BLOCK_N + tl.arange(0, BLOCK_N))[None, :], tl.arange(0, BLOCK_R)
    narrow: tl.constexpr = dx.dtype.element_ty
    in_a = (r[:, None] < RANK) & (n < width)
    factor = tl.load(a + r[:, None] * width + n, in_a, 0.0).to(narrow)
    total = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
    length = tl.minimum(SPAN, rows - tl.program_id(1) * SPAN)
    for start in tl.range(0, length, BLOCK_M, num_stages=STAGES):
        m = (down * SPAN + start + tl.arange(0, BLOCK_M))[:, None]
        inside = (m < rows) & (n < width)
        low = tl.load(dlow + m * RANK + r[None, :], (m < rows) & (r[None, :] < RANK), 0.0)
        z = tl.load(gate + m * gate_row + n, inside, 0.0).to(tl.float32)
        value = tl.load(x + m * x_row + n, inside, 0.0).to(tl.float32)
        back = tl.load(dx + m * width + n, inside, 0.0).to(tl.float32)
        opening = tl.sigmoid(z)
        back = (back + tl.dot(low, factor)) * opening
        tl.store(dgate + m * width + n, (back * value * (1 + z * (1 - opening))).to(narrow), inside)
        tl.store(dx + m * width + n, (back * z).to(narrow), inside)
        total = tl.dot(low.T, (value * opening * z).to(narrow), total)
    tl.store(da + (down * RANK + r[:, None]) * width + n, total, in_a)
