"""The Triton kernel behind `lora`'s backward. Importing this module imports Triton."""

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
