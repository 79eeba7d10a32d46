"""Qwen4's sparse attention: a token sees its best blocks of keys, and its own unfinished one."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    block_size: int,
    budget: int,
    positions: Tensor | None = None,
) -> Tensor:
    """q, k and v are (B, T, heads, size), and the indexer's `scores` are (B, T, blocks).

    `budget` counts tokens. Of blocks that tie, the first is chosen. `positions` are the queries'.
    """
    keys = torch.arange(k.shape[1], device=k.device)
    own = (keys[None] if positions is None else positions)[..., None]
    finished = (own + 1) // block_size
    merit = scores.where(keys[: scores.shape[-1]] < finished, -torch.inf)
    is_best = rank_blocks(merit, own[..., 0]) < budget // block_size
    blocks = keys // block_size
    seen = (is_best[..., blocks] | (blocks >= finished)) & (keys <= own)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, seen[:, None], enable_gqa=True).transpose(1, 2)


def rank_blocks(merit: Tensor, positions: Tensor) -> Tensor:
    """Each block's place, from 0 for the best. The gates hold it fixed by the `positions`."""
    return merit.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
