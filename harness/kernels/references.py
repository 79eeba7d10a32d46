"""Slow, step-by-step statements of each kernel, for float64. They share no code with any kernel."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

_NORM_EPSILON = 1e-6


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet, with `g` as (B, T, H), and KDA, with `g` as (B, T, H, K)."""
    heads, key_size, value_size = v.shape[2], k.shape[3], v.shape[3]
    if A_log is not None and dt_bias is not None:
        g = -A_log.exp()[:, None] * softplus(g + dt_bias.view(heads, key_size))
    if g.ndim == 3:
        g = g[..., None]
    key_head = torch.arange(heads, device=v.device) // (heads // k.shape[2])
    q, k = (x / (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).sqrt() for x in (q, k))
    q, k = q[:, :, key_head] / math.sqrt(key_size), k[:, :, key_head]

    outputs, final_states = [], []
    for index, (row, start, end) in enumerate(_sequences(v, cu_seqlens)):
        state = v.new_zeros(heads, key_size, value_size)
        if initial_state is not None:
            state = initial_state[index]
        steps = (x[row, start:end].unbind() for x in (q, k, v, g, beta))
        for q_t, k_t, v_t, g_t, beta_t in zip(*steps, strict=True):
            state = state * g_t.exp()[:, :, None]
            correction = beta_t[:, None] * (v_t - torch.einsum("hk,hkv->hv", k_t, state))
            state = state + k_t[:, :, None] * correction[:, None, :]
            outputs.append(torch.einsum("hk,hkv->hv", q_t, state))
        final_states.append(state)
    return torch.stack(outputs).view(v.shape), torch.stack(final_states)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A depthwise conv with SiLU. The state is the window of the last inputs, (N, D, W)."""
    outputs, final_states = [], []
    for index, (row, start, end) in enumerate(_sequences(x, cu_seqlens)):
        window = x.new_zeros(weight.shape) if initial_state is None else initial_state[index]
        for x_t in x[row, start:end].unbind():
            window = torch.cat([window[:, 1:], x_t[:, None]], dim=1)
            total = (window * weight).sum(1)
            outputs.append(silu(total if bias is None else total + bias))
        final_states.append(window)
    final_state = None if initial_state is None else torch.stack(final_states)
    return torch.stack(outputs).view(x.shape), final_state


def gated_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """LFM2's short conv: the first third of x's channels gates the last, and the second the sum."""
    width = len(weight)
    window, outputs = x.new_zeros(len(x), *weight.shape), []
    for x_t in x.unbind(1):
        gated = x_t[:, :width] * x_t[:, 2 * width :]
        window = torch.cat([window[..., 1:], gated[..., None]], dim=2)
        total = (window * weight).sum(2)
        outputs.append(x_t[:, width : 2 * width] * (total if bias is None else total + bias))
    return torch.stack(outputs, dim=1)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None = None, cap: float | None = None
) -> Tensor:
    """One query position at a time, with (B, heads, T, size) and fewer heads for k and v."""
    key_head = torch.arange(q.shape[1], device=q.device) // (q.shape[1] // k.shape[1])
    k, v = k[:, key_head], v[:, key_head]
    outputs = []
    for t, q_t in enumerate(q.unbind(2)):
        seen = slice(max(0, t + 1 - window) if window else 0, t + 1)
        scores = torch.einsum("bhd,bhsd->bhs", q_t, k[:, :, seen]) / math.sqrt(q.shape[3])
        if cap:
            scores = cap * torch.tanh(scores / cap)
        weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
        weights = weights / weights.sum(-1, keepdim=True)
        outputs.append(torch.einsum("bhs,bhsd->bhd", weights, v[:, :, seen]))
    return torch.stack(outputs, dim=2)


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, scores: Tensor, block_size: int, budget: int
) -> Tensor:
    """One query at a time, with the arguments of `harness.kernels.sparse_attention`'s function."""
    key_head = torch.arange(q.shape[2], device=q.device) // (q.shape[2] // k.shape[2])
    outputs = []
    for queries, keys, values, by_block in zip(q, k, v, scores.tolist(), strict=True):
        for t, (q_t, merit) in enumerate(zip(queries, by_block, strict=True)):
            finished = (t + 1) // block_size
            ranked = sorted((-merit[block], block) for block in range(finished))
            best = [block for _, block in ranked[: budget // block_size]]
            seen = [s for s in range(t + 1) if s // block_size in (*best, finished)]
            products = torch.einsum("hd,shd->hs", q_t, keys[seen][:, key_head])
            weights = (products / math.sqrt(q.shape[3])).softmax(-1)
            outputs.append(torch.einsum("hs,shd->hd", weights, values[seen][:, key_head]))
    return torch.stack(outputs).view(q.shape)


def ssd(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2's scan, with the arguments of `harness.kernels.mamba2.ssd`."""
    rows, _, heads, size = x.shape
    group = torch.arange(heads, device=x.device) // (heads // B.shape[2])
    state, outputs = x.new_zeros(rows, heads, B.shape[3], size), []
    for x_t, dt_t, B_t, C_t in zip(*(each.unbind(1) for each in (x, dt, B, C)), strict=True):
        written = torch.einsum("bh,bhn,bhp->bhnp", dt_t, B_t[:, group], x_t)
        state = (dt_t * A).exp()[..., None, None] * state + written
        outputs.append(torch.einsum("bhn,bhnp->bhp", C_t[:, group], state) + D[:, None] * x_t)
    return torch.stack(outputs, dim=1), state


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, group_size: int, norm_before_gate: bool
) -> Tensor:
    """Mamba-2's RMS norm, one group of channels at a time."""
    opening, parts = gate / (1 + (-gate).exp()), []
    for part in (x if norm_before_gate else x * opening).split(group_size, dim=-1):
        parts.append(part / (part.square().sum(-1, keepdim=True) / group_size + epsilon).sqrt())
    y = torch.cat(parts, dim=-1) * weight
    return y * opening if norm_before_gate else y


def route(
    logits: Tensor,
    top_k: int,
    *,
    normalise: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """One token at a time, with the arguments of `harness.kernels.routing.route`."""
    weights, chosen, size = [], [], logits.shape[1] // groups
    for row in logits:
        scores = row.exp() / row.exp().sum() if bias is None else 1 / (1 + (-row).exp())
        merit = (row if bias is None else scores + bias).tolist()
        members = [range(start, start + size) for start in range(0, len(row), size)]
        members.sort(key=lambda group: -sum(sorted(merit[expert] for expert in group)[-2:]))
        allowed = [expert for group in members[:kept_groups] for expert in group]
        best = sorted(allowed, key=lambda expert: (-merit[expert], expert))[:top_k]
        weights.append(scale * scores[best] / (scores[best].sum() if normalise else 1))
        chosen.append(best)
    return torch.stack(weights), torch.tensor(chosen, device=logits.device)


def experts(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Tensor, down: Tensor, activation: str
) -> Tensor:
    """One token and one expert at a time. `up` and `down` are (experts, outputs, inputs)."""
    ups, downs, outputs = up.unbind(), down.unbind(), []
    for x_t, own, shares in zip(x, chosen.tolist(), weights, strict=True):
        total = torch.zeros_like(x_t)
        for expert, share in zip(own, shares, strict=True):
            hidden = ups[expert] @ x_t
            if activation == "swiglu":
                hidden = silu(hidden[: len(hidden) // 2]) * hidden[len(hidden) // 2 :]
            else:
                hidden = hidden.clamp(min=0) ** 2
            total = total + share * (downs[expert] @ hidden)
        outputs.append(total)
    return torch.stack(outputs)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    epsilon: float,
    gate: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    """Qwen3.5's three norms, with the arguments of `harness.kernels.ops.pointwise.norm`."""
    unit = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
    y = unit * (1 + weight) if gate is None else unit * weight * silu(gate)
    if cos is None or sin is None:
        return y
    turned = cos.shape[-1]
    (a, b), rest = y[..., :turned].chunk(2, dim=-1), y[..., turned:]
    (cos_a, cos_b), (sin_a, sin_b) = (table[..., None, :].chunk(2, dim=-1) for table in (cos, sin))
    return torch.cat([a * cos_a - b * sin_a, b * cos_b + a * sin_b, rest], dim=-1)


def mamba3(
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
    z: Tensor | None = None,
    mimo_z: Tensor | None = None,
    D: Tensor | None = None,
) -> Tensor:
    """Mamba-3 MIMO, with the arguments of `harness.kernels.mamba3.forward`."""
    batch, length, heads, value_size = v.shape
    group = torch.arange(heads, device=v.device) // (heads // q.shape[3])
    theta = torch.zeros_like(angles[:, 0])
    state = previous = v.new_zeros(batch, heads, value_size, q.shape[4])
    outputs = []
    steps = [x.unbind(1) for x in (q, k, v, angles)] + [x.unbind(2) for x in (adt, dt, trap)]
    gates = [None] * length if z is None else z.unbind(1)
    for q_t, k_t, v_t, angles_t, adt_t, dt_t, trap_t, z_t in zip(*steps, gates, strict=True):
        theta = theta + math.pi * angles_t.tanh() * dt_t[..., None]
        queries = _rotate(q_t[:, :, group].transpose(1, 2) + q_bias, theta)
        keys = _rotate(k_t[:, :, group].transpose(1, 2) + k_bias, theta)
        values = v_t[:, :, None] * mimo_v
        update = torch.einsum("bhrp,bhrn->bhpn", values, keys)
        decay, step, mix = (x[..., None, None] for x in (adt_t.exp(), dt_t, trap_t.sigmoid()))
        state = decay * (state + (1 - mix) * step * previous) + mix * step * update
        previous = update
        y = torch.einsum("bhpn,bhrn->bhrp", state, queries)
        if D is not None:
            y = y + D[:, None, None] * values
        if z_t is not None and mimo_z is not None:
            y = y * silu(z_t[:, :, None] * mimo_z)
        outputs.append((mimo_o * y).sum(2))
    return torch.stack(outputs, dim=1)


def in_float64(reference: Callable[..., Any]) -> Callable[..., Any]:
    """For use inside a model: `(output, state)`, with the output in its first argument's type."""

    def run(*arguments: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        output, state = reference(*(x.double() for x in (*arguments, bias) if x is not None))
        return output.to(arguments[0].dtype), state

    return run


def _rotate(x: Tensor, theta: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    cos, sin = theta.cos()[:, :, None], theta.sin()[:, :, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


def _sequences(x: Tensor, cu_seqlens: Tensor | None) -> list[tuple[int, int, int]]:
    """The row, start and end of each sequence: one a row, or several packed into one row."""
    if cu_seqlens is None:
        return [(row, 0, x.shape[1]) for row in range(x.shape[0])]
    return [(0, start, end) for start, end in pairwise(cu_seqlens.tolist())]


NF4_CODES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""The values of the format, as bitsandbytes has them."""


def quantize_nf4(weight: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each value's nearest code, two to a byte; and the largest magnitude in each block."""
    blocks = weight.double().view(-1, block)
    scales, codes = blocks.abs().amax(1), blocks.new_tensor(NF4_CODES)
    ratios = (blocks / scales[:, None]).nan_to_num()
    nearest = torch.bucketize(ratios, (codes[1:] + codes[:-1]) / 2)
    return (16 * nearest[:, 0::2] + nearest[:, 1::2]).byte(), scales


def dequantize_nf4(packed: Tensor, scales: Tensor) -> Tensor:
    """In float64, of the BF16 values that the format stands for."""
    nearest = torch.stack([packed // 16, packed % 16], -1).flatten(1).long()
    values = scales.double().new_tensor(NF4_CODES)[nearest] * scales.double()[:, None]
    return values.float().bfloat16().double()
