"""Mamba-3 MIMO in chunks: differentiable, deterministic, and linear in the length."""

import math
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from harness.errors import UsageError

__all__ = ["forward"]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    mimo_v: Tensor,
    mimo_o: Tensor,
    angles: Tensor,
    adt: Tensor,
    dt: Tensor,
    trap: Tensor,
    *,
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
    chunk_size: int = 16,
) -> Tensor:
    """Return (B, S, H, P) in the type of `v`; 16-bit inputs are computed in FP32.

    `q`, `k`: (B, S, R, G, N). `v`, `z`: (B, S, H, P). The biases: (H, R, N). The three `mimo_`:
    (H, R, P). `angles`: (B, S, H, N/2). `adt`, `dt`, `trap`: (B, H, S). `D`: (H).
    """
    _check_shapes(locals())
    dtype, length = torch.promote_types(v.dtype, torch.float32), v.shape[1]

    def chunks(x: Tensor, dtype: torch.dtype = dtype) -> Tensor:
        """From (B, H, S, ...) to (B, H, chunks, C, ...), padded with steps of no effect."""
        padding = (0, 0) * (x.ndim - 3) + (0, -length % chunk_size)
        return pad(x.to(dtype), padding).unflatten(2, (-1, chunk_size))

    def by_head(x: Tensor) -> Tensor:
        return x.to(dtype)[:, None, None]

    # Angles and log decays are sums over many steps, which FP32 would lose the end of.
    turns = angles.transpose(1, 2).to(dtype).tanh() * (math.pi * dt.to(dtype))[..., None]
    theta = _running_sum(chunks(turns, torch.float64)).remainder(2 * math.pi).to(dtype)
    rotation = torch.complex(theta.cos(), theta.sin())[:, :, :, :, None]
    queries, keys = (
        _rotated(chunks(x.permute(0, 3, 1, 2, 4)), by_head(bias), rotation)
        for x, bias in ((q, q_bias), (k, k_bias))
    )
    values = chunks(v.transpose(1, 2))[..., None, :] * by_head(mimo_v)

    # A step's update enters at its own step, and once more at the next.
    mix, step = trap.to(dtype).sigmoid(), dt.to(dtype)
    own_weight = mix * step
    later_weight = own_weight + pad(((1 - mix) * step)[..., 1:], (0, 1))
    log_decay = _sum_within_chunks(chunks(adt, torch.float64)[..., None])[..., 0]
    y = _scan(queries, keys, values, log_decay, chunks(own_weight), chunks(later_weight))

    if D is not None:
        y = torch.addcmul(y, values, D.to(dtype).view(-1, 1, 1, 1, 1))
    if z is not None and mimo_z is not None:
        y = y * silu(chunks(z.transpose(1, 2))[..., None, :] * by_head(mimo_z))
    y = (y * by_head(mimo_o)).sum(-2)
    return y.flatten(2, 3)[:, :, :length].transpose(1, 2).contiguous().to(v.dtype)


def _scan(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, own: Tensor, later: Tensor
) -> Tensor:
    """The state's read-out for each step and rank; the first three are (B, H, chunks, C, R, ·)."""
    size, ranks, dtype = *values.shape[3:5], values.dtype
    queries, keys = queries.flatten(3, 4), keys.flatten(3, 4)
    not_past = torch.ones(size, size, dtype=torch.bool, device=values.device).triu()
    gaps = (log_decay[..., :, None] - log_decay[..., None, :]).masked_fill(not_past, -math.inf)
    weights = gaps.to(dtype).exp() * later[..., None, :] + torch.diag_embed(own)
    scores = (queries @ keys.mT).unflatten(3, (size, ranks))
    scores = scores * weights[..., None].expand(*weights.shape, ranks).flatten(-2)[..., None, :]
    within = scores.flatten(3, 4) @ values.flatten(3, 4)

    until_end = (log_decay[..., -1:] - log_decay).to(dtype).exp() * later
    updates = keys.mT @ (values * until_end[..., None, None]).flatten(3, 4)
    since_start = log_decay.to(dtype).exp()
    states = [torch.zeros_like(updates[:, :, 0])]
    for update, decay in zip(updates.unbind(2)[:-1], since_start[..., -1].unbind(2), strict=False):
        states.append(torch.addcmul(update, states[-1], decay[..., None, None]))
    carried = queries @ torch.stack(states, dim=2)
    return torch.addcmul(
        within.view_as(values), carried.view_as(values), since_start[..., None, None]
    )


def _rotated(x: Tensor, bias: Tensor, rotation: Tensor) -> Tensor:
    """Give each head its group's vectors, add its bias, and turn channels n and n + N/2.

    A pair is one complex number, so the channels come out interleaved. Queries and keys only
    ever meet in dot products, which do not mind.
    """
    groups = x.shape[1]
    pairs, bias_pairs = (torch.complex(*part.chunk(2, dim=-1)) for part in (x, bias))
    biased = pairs[:, :, None].contiguous() + bias_pairs.unflatten(0, (groups, -1))
    return torch.view_as_real(biased.flatten(1, 2) * rotation).flatten(-2)


def _sum_within_chunks(x: Tensor) -> Tensor:
    # A product with a triangle, since `cumsum` on CUDA does not promise the same bits.
    return x.new_ones(x.shape[3], x.shape[3]).tril() @ x


def _running_sum(x: Tensor) -> Tensor:
    within = _sum_within_chunks(x)
    totals = within[:, :, :, -1].unbind(2)
    before = accumulate(totals[:-1], initial=torch.zeros_like(totals[0]))
    return within + torch.stack(list(before), dim=2)[:, :, :, None]


def _check_shapes(given: dict[str, Tensor]) -> None:
    q, v, chunk_size = given["q"], given["v"], given["chunk_size"]
    if q.ndim != 5 or v.ndim != 4:
        raise UsageError(f"q must be (B, S, R, G, N) and v (B, S, H, P), not {q.shape}, {v.shape}")
    (batch, length, ranks, groups, size), (heads, width) = q.shape, v.shape[2:]
    if 0 in (*q.shape, *v.shape) or size % 2 or heads % groups:
        raise UsageError(
            f"no size may be 0, N must be even, and G must divide H: q is {tuple(q.shape)} "
            f"and v is {tuple(v.shape)}"
        )
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise UsageError(f"chunk_size must be a whole number from 1 up, not {chunk_size!r}")
    if (given["z"] is None) != (given["mimo_z"] is None):
        raise UsageError("give both z and mimo_z, or neither")
    expected = {
        ("q", "k"): (batch, length, ranks, groups, size),
        ("v", "z"): (batch, length, heads, width),
        ("q_bias", "k_bias"): (heads, ranks, size),
        ("mimo_v", "mimo_o", "mimo_z"): (heads, ranks, width),
        ("angles",): (batch, length, heads, size // 2),
        ("adt", "dt", "trap"): (batch, heads, length),
        ("D",): (heads,),
    }
    for names, shape in expected.items():
        for name in names:
            if given[name] is not None and given[name].shape != shape:
                raise UsageError(
                    f"{name} must have the shape {shape}, not {tuple(given[name].shape)}"
                )
