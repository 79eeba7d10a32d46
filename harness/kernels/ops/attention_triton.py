"""The Triton kernels behind `attention_fused`. Importing this module imports Triton.

Tensors are (tokens, heads, SIZE). A program writes `OWN` tokens of one head, and goes through the
tokens on the other side `STEP` at a time, so no addition is atomic. Logarithms are to base 2.
"""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tiles(x, tokens, HEADS: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr):
    """Past the last token it reads zeros."""
    return tl.make_tensor_descriptor(x, [tokens, HEADS * SIZE], [HEADS * SIZE, 1], [HEIGHT, SIZE])


@triton.jit
def _places(m, head, HEADS: tl.constexpr, SIZE: tl.constexpr):
    return (m[:, None].to(tl.int64) * HEADS + head) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _own_queries(tokens, HEADS: tl.constexpr, OWN: tl.constexpr):
    """The first token and the head. A row's last queries see the most keys, so they start first."""
    block = tl.cdiv(tokens, OWN) - 1 - tl.program_id(0) // HEADS
    return block * OWN, tl.program_id(0) % HEADS


@triton.jit
def _scores(products, scale, cap):
    """With the cap's slope at each."""
    if cap is None:
        return products * (scale * _LOG2_E), 1.0
    else:  # noqa: RET505 - Triton would go on to compile the rest
        x = products * (scale / cap)
        # Near zero the usual form cancels, and the cap then multiplies what is left of it.
        s = x * x
        series = x * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
        tanh = tl.where(s < 1 / 16, series, 1 - 2 / (tl.exp(2 * x) + 1))
        return tanh * (cap * _LOG2_E), 1 - tanh * tanh


@triton.jit(do_not_specialize=["tokens"])
def attention_forward(
    q, k, v, first, out, lse, tokens, scale, cap, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`first` has the first key that each query sees."""
    start, head = _own_queries(tokens, HEADS, OWN)
    m, column = start + tl.arange(0, OWN), head // (HEADS // KV_HEADS) * SIZE
    queries = _tiles(q, tokens, HEADS, SIZE, OWN).load([start, head * SIZE])
    keys, values = _tiles(k, tokens, KV_HEADS, SIZE, STEP), _tiles(v, tokens, KV_HEADS, SIZE, STEP)
    lowest = tl.load(first + m, m < tokens, 0)
    mixed, total = tl.zeros((OWN, SIZE), tl.float32), tl.zeros((OWN,), tl.float32)
    largest = tl.full((OWN,), -1e30, tl.float32)  # finite, for a query that sees nothing of a tile
    for at in range(tl.load(first + start) // STEP * STEP, start + OWN, STEP):
        n = (at + tl.arange(0, STEP))[None, :]
        scores, _ = _scores(tl.dot(queries, keys.load([at, column]).T), scale, cap)
        scores = tl.where((n <= m[:, None]) & (n >= lowest[:, None]), scores, float("-inf"))
        top = tl.maximum(largest, tl.max(scores, 1))
        p, kept = tl.exp2(scores - top[:, None]), tl.exp2(largest - top)
        mixed = tl.dot(p.to(queries.dtype), values.load([at, column]), mixed * kept[:, None])
        total, largest = total * kept + tl.sum(p, 1), top
    mixed = (mixed / total[:, None]).to(queries.dtype)
    tl.store(out + _places(m, head, HEADS, SIZE), mixed, m[:, None] < tokens)
    tl.store(lse + head * tokens + m, largest + tl.log2(total), m < tokens)


@triton.jit(do_not_specialize=["tokens"])
def attention_backward_queries(
    q, k, v, dy, lse, totals, first, out, dq, tokens, scale, cap, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """It also writes `totals`: each output's product with its gradient."""
    start, head = _own_queries(tokens, HEADS, OWN)
    m, column = start + tl.arange(0, OWN), head // (HEADS // KV_HEADS) * SIZE
    places, inside = _places(m, head, HEADS, SIZE), m[:, None] < tokens
    back = tl.load(dy + places, inside, 0.0)
    total = tl.sum(back.to(tl.float32) * tl.load(out + places, inside, 0.0).to(tl.float32), 1)
    tl.store(totals + head * tokens + m, total, m < tokens)
    queries = _tiles(q, tokens, HEADS, SIZE, OWN).load([start, head * SIZE])
    keys, values = _tiles(k, tokens, KV_HEADS, SIZE, STEP), _tiles(v, tokens, KV_HEADS, SIZE, STEP)
    lowest = tl.load(first + m, m < tokens, tokens)
    logs = tl.load(lse + head * tokens + m, m < tokens, 0.0)
    result = tl.zeros((OWN, SIZE), tl.float32)
    for at in range(tl.load(first + start) // STEP * STEP, start + OWN, STEP):
        n, key = (at + tl.arange(0, STEP))[None, :], keys.load([at, column])
        products, dp = tl.dot(queries, key.T), tl.dot(back, values.load([at, column]).T)
        scores, slope = _scores(products, scale, cap)
        seen = (n <= m[:, None]) & (n >= lowest[:, None])
        p = tl.where(seen, tl.exp2(scores - logs[:, None]), 0.0)
        result = tl.dot((p * (dp - total[:, None]) * slope).to(key.dtype), key, result)
    tl.store(dq + _places(m, head, HEADS, SIZE), (result * scale).to(queries.dtype), inside)


@triton.jit(do_not_specialize=["tokens"])
def attention_backward_keys(
    q, k, v, dy, lse, totals, ends, gradient, tokens, scale, cap, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    OF_VALUES: tl.constexpr,
):  # fmt: skip
    """The gradient of the keys or of the values: both at once would not fit in the registers.

    `ends` has one past the last query that sees each key.
    """
    start, group = tl.program_id(0) // KV_HEADS * OWN, tl.program_id(0) % KV_HEADS
    n, share = start + tl.arange(0, OWN), HEADS // KV_HEADS
    keys = _tiles(k, tokens, KV_HEADS, SIZE, OWN).load([start, group * SIZE])
    if not OF_VALUES:
        values = _tiles(v, tokens, KV_HEADS, SIZE, OWN).load([start, group * SIZE])
    queries, backs = _tiles(q, tokens, HEADS, SIZE, STEP), _tiles(dy, tokens, HEADS, SIZE, STEP)
    beyond = tl.load(ends + n, n < tokens, 0)
    result = tl.zeros((OWN, SIZE), tl.float32)
    # One loop over the tokens and the group's heads, so that its loads never drain.
    for index in range(tl.cdiv(tl.max(beyond) - start, STEP) * share):
        at, head = start + index // share * STEP, group * share + index % share
        m = at + tl.arange(0, STEP)
        query, back = queries.load([at, head * SIZE]), backs.load([at, head * SIZE])
        logs = tl.load(lse + head * tokens + m, m < tokens, 0.0)
        products = tl.dot(keys, query.T)
        if not OF_VALUES:
            dp = tl.dot(values, back.T)
        scores, slope = _scores(products, scale, cap)
        seen = (n[:, None] <= m[None, :]) & (m[None, :] < beyond[:, None])
        p = tl.where(seen, tl.exp2(scores - logs[None, :]), 0.0)
        if OF_VALUES:
            result = tl.dot(p.to(back.dtype), back, result)
        else:
            total = tl.load(totals + head * tokens + m, m < tokens, 0.0)
            result = tl.dot((p * (dp - total[None, :]) * slope).to(query.dtype), query, result)
    if not OF_VALUES:
        result *= scale
    places = _places(n, group, KV_HEADS, SIZE)
    tl.store(gradient + places, result.to(keys.dtype), n[:, None] < tokens)
