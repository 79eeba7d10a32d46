"""The `portable` back end of Gated DeltaNet.

All that a chunk can do alone is done for every chunk at once, and only the state passes from one
to the next. `chunked_rule` has the same sums in their plainest form.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from harness.kernels.portable.elementary import exp, rsqrt
from harness.kernels.portable.mode import as_one_operator
from harness.kernels.portable.sums import causal_product, inverse, product, running_total, total

CHUNK = 32


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    *,
    output_final_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    rows, length, heads, _ = v.shape
    size = min(length, CHUNK)

    def in_chunks(x: Tensor) -> Tensor:
        """(chunks · rows · heads, tokens, size). Zeros fill the last chunk, and change nothing."""
        x = pad(x, (0, 0, 0, 0, 0, -length % size)) if length % size else x
        x = x.view(rows, -1, size, x.shape[2], 1, x.shape[3]).permute(1, 0, 3, 4, 2, 5)
        return x.expand(-1, -1, -1, heads // x.shape[2], -1, -1).flatten(0, 3).contiguous()

    q, k = _Normed.apply(q.float(), k.shape[-1] ** -0.5), _Normed.apply(k.float(), 1.0)
    streams = (in_chunks(x.float()) for x in (q, k, v, g[..., None], beta[..., None]))
    first = None if initial_state is None else initial_state.flatten(0, 1)
    output, last = _Chunks.apply(rows * heads, output_final_state, first, *streams)
    output = output.view(-1, rows, heads, size, v.shape[3]).permute(1, 0, 3, 2, 4).flatten(1, 2)
    output = output[:, :length] if length % size else output
    return output.to(v.dtype), None if last is None else last.unflatten(0, (rows, heads))


class _Normed(torch.autograd.Function):
    """Each head's vector, at the given length."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, length: float) -> Tensor:
        y, factor = _normed(x, length)
        ctx.save_for_backward(y, factor)
        ctx.length = length
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        y, factor = ctx.saved_tensors
        return _normed_backward(dy, y, factor, ctx.length), None


@as_one_operator
def _normed(x: Tensor, length: float) -> tuple[Tensor, Tensor]:
    factor = rsqrt(_dots(x, x).add_(1e-6)).mul_(length)
    return x * factor, factor


@as_one_operator
def _normed_backward(dy: Tensor, y: Tensor, factor: Tensor, length: float) -> Tensor:
    return (y * _dots(dy, y).mul_(-1 / (length * length))).add_(dy).mul_(factor)


class _Kept(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    since_start: Tensor
    until_end: Tensor
    between: Tensor
    """These three are decays: to each token, from it, and from each earlier one to it."""
    overlaps: Tensor
    scores: Tensor
    solver: Tensor
    """The inverse of the triangular system that ties each correction to those before it."""
    corrections: Tensor
    erasers: Tensor
    """What the state at a chunk's start adds to its corrections, as weights on that state.

    A first chunk that reads no state has none, so they are counted from the end.
    """
    states: Tensor


class _Span(NamedTuple):
    """Which chunks meet a state: a first one may start from zeros, and a last one end unread."""

    width: int
    chunks: int
    has_first: bool
    has_last: bool

    def reads(self, chunk: int) -> bool:
        return chunk > 0 or self.has_first

    def writes(self, chunk: int) -> bool:
        return chunk < self.chunks - 1 or self.has_last

    @property
    def reading(self) -> slice:
        return slice(0 if self.has_first else self.width, self.chunks * self.width)

    @property
    def writing(self) -> slice:
        return slice(0, (self.chunks - (not self.has_last)) * self.width)


class _Chunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, width: int, has_last: bool, first: Tensor | None, *streams: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        ctx.span = _Span(width, len(streams[0]) // width, first is not None, has_last)
        output, kept = _forward(ctx.span, first, *streams)
        ctx.save_for_backward(*kept)
        return output, kept.states[-width:].clone() if has_last else None

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dlast: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx.span, _Kept(*ctx.saved_tensors), dy.contiguous(), dlast)


@as_one_operator
def _forward(
    span: _Span, first: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, _Kept]:
    log_decay, reading = running_total(g, 1), span.reading
    since_start, until_end = exp(log_decay), exp(log_decay[:, -1:] - log_decay)
    between = exp(log_decay - log_decay.mT).tril_()
    overlaps, scores = product(k, k.mT).mul_(between).tril_(-1), product(q, k.mT).mul_(between)
    solver = inverse(overlaps * beta)
    weights = solver * beta.mT
    corrections = causal_product(weights, v)
    erasers = causal_product(weights[reading], k[reading] * -since_start[reading])

    states = k.new_empty(len(k) + span.width, k.shape[2], v.shape[2])
    if first is not None:
        states[: span.width] = first
    state, correction, eraser, written, decay = (
        x.split(span.width)
        for x in (states, corrections, erasers, (k * until_end).mT, since_start[:, -1:])
    )
    for n in range(span.chunks):
        if span.reads(n):
            product(eraser[n - span.chunks], state[n], plus=correction[n], out=correction[n])
        if span.writes(n):
            left = state[n] * decay[n] if span.reads(n) else None
            product(written[n], correction[n], plus=left, out=state[n + 1])

    y = causal_product(scores, corrections)
    product(q[reading] * since_start[reading], states[reading], plus=y[reading], out=y[reading])
    decays, system = (since_start, until_end, between), (overlaps, scores, solver)
    return y, _Kept(q, k, v, beta, *decays, *system, corrections, erasers, states)


@as_one_operator
def _backward(
    span: _Span, kept: _Kept, dy: Tensor, dlast: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients of the first state, q, k, v, g and beta."""
    q, k, v, beta, since_start, until_end, between, overlaps, scores, *_ = kept
    dcorrections, dstates = _through_the_states(span, kept, dy, dlast)

    # Within each chunk. `dsides` is of the system's right-hand sides.
    dsides = product(kept.solver.mT, dcorrections)
    dscores, dsystem = product(dy, kept.corrections.mT), product(dsides, kept.corrections.mT).neg_()
    dbeta, doverlaps = _dots(dsides, v).add_(_dots(dsystem, overlaps)), dsystem * beta
    # A token's decay to itself is 1. Its two terms would cancel, and leave their rounding.
    dgaps = (dscores * scores).tril_(-1).add_(doverlaps * overlaps)
    dlog_decay = total(dgaps - dgaps.mT, [-1], keepdim=True)
    dqk, dkk = dscores.mul_(between), doverlaps.mul_(between).tril_(-1)
    dq, dk = product(dqk, k), product(dqk.mT, q, plus=product(dkk + dkk.mT, k))

    # Through what the queries and the keys read of the state.
    reading, writing = span.reading, span.writing
    by_query, by_key = (
        product(x[reading], kept.states[reading].mT).mul_(since_start[reading])
        for x in (dy, dsides)
    )
    along_key = _dots(by_key, k[reading])
    dlog_decay[reading].add_(_dots(by_query, q[reading])).sub_(along_key * beta[reading])
    dbeta[reading].sub_(along_key)
    dq[reading].add_(by_query)
    dk[reading].sub_(by_key.mul_(beta[reading]))
    dg = running_total(dlog_decay.flip(1), 1).flip(1)

    # Through what the keys write to it, and through its own decay.
    dnext, both = dstates[span.width :], slice(reading.start, writing.stop)
    by_writing = product(kept.corrections[writing], dnext[writing].mT).mul_(until_end[writing])
    dk[writing].add_(by_writing)
    dg[writing, 1:].add_(running_total(_dots(by_writing, k[writing])[:, :-1], 1))
    ddecay = _dots(kept.states[both].flatten(1), dnext[both].flatten(1))
    dg[both].add_(ddecay[:, None] * since_start[both, -1:])
    dfirst = dstates[: span.width] if span.has_first else None
    return dfirst, dq, dk, dsides.mul_(beta), dg, dbeta


def _through_the_states(
    span: _Span, kept: _Kept, dy: Tensor, dlast: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the corrections and of the states, from the last chunk to the first."""
    dcorrections, dstates = product(kept.scores.mT, dy), torch.empty_like(kept.states)
    if dlast is not None:
        dstates[-span.width :] = dlast
    queries, keys = kept.q * kept.since_start, kept.k * kept.until_end
    dstate, dcorrection, doutput, read, eraser, written, decay = (
        x.split(span.width)
        for x in (
            dstates,
            dcorrections,
            dy,
            queries.mT,
            kept.erasers.mT,
            keys,
            kept.since_start[:, -1:],
        )
    )
    for n in reversed(range(span.chunks)):
        if span.writes(n):
            product(written[n], dstate[n + 1], plus=dcorrection[n], out=dcorrection[n])
        if span.reads(n):
            left = dstate[n + 1] * decay[n] if span.writes(n) else None
            product(read[n], doutput[n], plus=left, out=dstate[n])
            product(eraser[n - span.chunks], dcorrection[n], plus=dstate[n], out=dstate[n])
    return dcorrections, dstates


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return total(a * b, [-1], keepdim=True)
