"""The Triton kernels behind `attention_fused`. Importing this module imports Triton.

Tensors are (tokens, heads, SIZE), and `first` has the first key that each query sees. The two
backward kernels each own what they write, so no addition is atomic.
"""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _place(m, head, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr):
    c = tl.arange(0, BLOCK_D)[None, :]
    return (m[:, None].to(tl.int64) * HEADS + head) * SIZE + c, (m < tokens)[:, None] & (c < SIZE)


@triton.jit
def _tanh_of_scores(q, k, factor):
    x = tl.dot(q, tl.trans(k)) * factor
    # Near zero the usual form cancels, and the cap then multiplies what is left of it.
    s = x * x
    series = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(s < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _backward_tile(q, k, v, dy, lse, total, seen, cap, scale):
    """The weights of a tile, and the gradient of its uncapped products."""
    t = _tanh_of_scores(q, k, scale / cap)
    p = tl.where(seen, tl.exp(cap * t - lse[:, None]), 0.0)
    return p, p * (tl.dot(dy, tl.trans(v)) - total[:, None]) * (1 - t * t) * scale


@triton.jit(do_not_specialize=["tokens"])
def capped_forward(
    q, k, v, first, out, lse, tokens, cap, scale, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    start, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    m = start + tl.arange(0, BLOCK)
    at, inside = _place(m, head, tokens, HEADS, SIZE, BLOCK_D)
    queries, lowest = tl.load(q + at, inside, 0.0), tl.load(first + m, m < tokens, 0)
    mixed = tl.zeros((BLOCK, BLOCK_D), tl.float32)
    total, largest = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32) - cap
    for block in range(tl.load(first + start).to(tl.int32) // BLOCK, tl.program_id(0) + 1):
        n = block * BLOCK + tl.arange(0, BLOCK)
        there, real = _place(n, head // (HEADS // KV_HEADS), tokens, KV_HEADS, SIZE, BLOCK_D)
        scores = cap * _tanh_of_scores(queries, tl.load(k + there, real, 0.0), scale / cap)
        seen = (n[None, :] <= m[:, None]) & (n[None, :] >= lowest[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        top = tl.maximum(largest, tl.max(scores, 1))
        p, kept = tl.exp(scores - top[:, None]), tl.exp(largest - top)
        values = tl.load(v + there, real, 0.0)
        mixed = mixed * kept[:, None] + tl.dot(p.to(values.dtype), values)
        total, largest = total * kept + tl.sum(p, 1), top
    tl.store(out + at, (mixed / total[:, None]).to(out.dtype.element_ty), inside)
    tl.store(lse + m * HEADS + head, largest + tl.log(total), m < tokens)


@triton.jit(do_not_specialize=["tokens"])
def capped_backward_queries(
    q, k, v, first, dy, lse, totals, dq, tokens, cap, scale, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    start, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    m = start + tl.arange(0, BLOCK)
    at, inside = _place(m, head, tokens, HEADS, SIZE, BLOCK_D)
    queries, back = tl.load(q + at, inside, 0.0), tl.load(dy + at, inside, 0.0)
    logs = tl.load(lse + m * HEADS + head, m < tokens, 0.0)
    total = tl.load(totals + m * HEADS + head, m < tokens, 0.0)
    lowest = tl.load(first + m, m < tokens, tokens)
    result = tl.zeros((BLOCK, BLOCK_D), tl.float32)
    for block in range(tl.load(first + start).to(tl.int32) // BLOCK, tl.program_id(0) + 1):
        n = block * BLOCK + tl.arange(0, BLOCK)
        there, real = _place(n, head // (HEADS // KV_HEADS), tokens, KV_HEADS, SIZE, BLOCK_D)
        keys, values = tl.load(k + there, real, 0.0), tl.load(v + there, real, 0.0)
        seen = (n[None, :] <= m[:, None]) & (n[None, :] >= lowest[:, None])
        _, ds = _backward_tile(queries, keys, values, back, logs, total, seen, cap, scale)
        result += tl.dot(ds.to(keys.dtype), keys)
    tl.store(dq + at, result.to(dq.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def capped_backward_keys(
    q, k, v, first, dy, lse, totals, ends, dk, dv, tokens, cap, scale, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    start, group = tl.program_id(0) * BLOCK, tl.program_id(1)
    n = start + tl.arange(0, BLOCK)
    there, real = _place(n, group, tokens, KV_HEADS, SIZE, BLOCK_D)
    keys, values = tl.load(k + there, real, 0.0), tl.load(v + there, real, 0.0)
    end = tl.load(ends + tl.minimum(start + BLOCK, tokens) - 1).to(tl.int32)
    dkeys, dvalues = tl.zeros((BLOCK, BLOCK_D), tl.float32), tl.zeros((BLOCK, BLOCK_D), tl.float32)
    for head in range(group * (HEADS // KV_HEADS), (group + 1) * (HEADS // KV_HEADS)):
        for block in range(tl.program_id(0), tl.cdiv(end, BLOCK)):
            m = block * BLOCK + tl.arange(0, BLOCK)
            at, inside = _place(m, head, tokens, HEADS, SIZE, BLOCK_D)
            queries, back = tl.load(q + at, inside, 0.0), tl.load(dy + at, inside, 0.0)
            logs = tl.load(lse + m * HEADS + head, m < tokens, 0.0)
            total = tl.load(totals + m * HEADS + head, m < tokens, 0.0)
            lowest = tl.load(first + m, m < tokens, tokens)
            seen = (n[None, :] <= m[:, None]) & (n[None, :] >= lowest[:, None])
            p, ds = _backward_tile(queries, keys, values, back, logs, total, seen, cap, scale)
            dvalues += tl.dot(tl.trans(p.to(back.dtype)), back)
            dkeys += tl.dot(tl.trans(ds.to(queries.dtype)), queries)
    tl.store(dk + there, dkeys.to(dk.dtype.element_ty), real)
    tl.store(dv + there, dvalues.to(dv.dtype.element_ty), real)
