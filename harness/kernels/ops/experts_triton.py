"""The Triton kernels behind `experts_fused`. Importing this module imports Triton."""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def experts_sum(
    rows, places, weights, out, tokens,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    c = tl.arange(0, BLOCK_N)[None, :]
    inside = (m < tokens)[:, None] & (c < WIDTH)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for slot in tl.static_range(TOP_K):
        place = tl.load(places + m * TOP_K + slot, m < tokens, 0)[:, None]
        row = tl.load(rows + place * WIDTH + c, inside, 0.0).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + m * TOP_K + slot, m < tokens, 0.0)[:, None]
        total += row
    tl.store(out + m[:, None] * WIDTH + c, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def experts_spread(
    rows, places, weights, dy, drows, dweights, tokens,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The backward of the weighted sum. Each row belongs to one token, so it is written once."""
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    c = tl.arange(0, BLOCK_N)[None, :]
    inside = (m < tokens)[:, None] & (c < WIDTH)
    back = tl.load(dy + m[:, None] * WIDTH + c, inside, 0.0).to(tl.float32)
    for slot in tl.static_range(TOP_K):
        place = tl.load(places + m * TOP_K + slot, m < tokens, 0)[:, None]
        weight = tl.load(weights + m * TOP_K + slot, m < tokens, 0.0)[:, None]
        row = tl.load(rows + place * WIDTH + c, inside, 0.0).to(tl.float32)
        tl.store(drows + place * WIDTH + c, (back * weight).to(drows.dtype.element_ty), inside)
        tl.store(dweights + m * TOP_K + slot, tl.sum(back * row, 1), m < tokens)
