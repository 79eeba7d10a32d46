"""The gated delta rule in chunks, in plain PyTorch, for a decay a head (GDN) or a channel (KDA).

Matrix products take their operands in the inputs' type, as a fast kernel's do, so this form's
error is what the gates calibrate against.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import softplus


def chunked_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(v.dtype, torch.float32)
    heads, key_size = v.shape[2], k.shape[3]
    g = g.to(wide).reshape(*v.shape[:3], -1)
    if A_log is not None and dt_bias is not None:
        g = softplus(g + dt_bias.view(heads, -1)) * -A_log.exp().view(heads, 1)
    q, k = (_unit(x.to(wide)).repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    streams = [x.to(wide).transpose(1, 2) for x in (q * key_size**-0.5, k, v, g, beta[..., None])]

    bounds = [0, v.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    if initial_state is None:
        initial_state = g.new_zeros(len(v) * (len(bounds) - 1), heads, key_size, v.shape[3])
    outputs, final_states = [], []
    for (start, end), state in zip(pairwise(bounds), initial_state.split(len(v)), strict=True):
        chunks = (x[:, :, start:end].split(chunk_size, dim=2) for x in streams)
        for q_c, k_c, v_c, g_c, beta_c in zip(*chunks, strict=True):
            output, state = _chunk(q_c, k_c, v_c, g_c, beta_c, state, v.dtype)
            outputs.append(output)
        final_states.append(state)
    return torch.cat(outputs, dim=2).transpose(1, 2).to(v.dtype), torch.cat(final_states)


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    def product(a: Tensor, b: Tensor) -> Tensor:
        return (a.to(dtype) @ b.to(dtype)).to(g.dtype)

    def decayed_scores(x: Tensor) -> Tensor:
        if g.shape[-1] == 1:
            return product(x, k.mT) * between[..., 0]
        return (x[:, :, :, None] * k[:, :, None] * between).sum(-1)

    log_decay = g.cumsum(2)
    since_start, until_end = log_decay.exp(), (log_decay[:, :, -1:] - log_decay).exp()
    future = torch.ones(g.shape[2], g.shape[2], dtype=torch.bool, device=g.device).triu(1)
    gaps = log_decay[:, :, :, None] - log_decay[:, :, None]
    between = gaps.masked_fill(future[..., None], -torch.inf).exp()

    # Each step's correction depends on those before it: one unit lower-triangular system.
    unexplained = beta * (v - product(k * since_start, state))
    corrections = torch.linalg.solve_triangular(
        (beta * decayed_scores(k)).tril(-1), unexplained, upper=False, unitriangular=True
    )
    output = product(q * since_start, state) + product(decayed_scores(q), corrections)
    return output, state * since_start[:, :, -1:].mT + product((k * until_end).mT, corrections)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
