"""Choose each token's experts, and weigh them. Of experts that tie, the first is chosen."""

import torch
from torch import Tensor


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
    """The weights, in FP32, and the experts, each as (tokens, top_k).

    The scores are the softmax of the logits. With a `bias` they are the sigmoid, as in DeepSeek-V3:
    the bias then steers the choice alone, among the experts of the best groups.
    """
    logits = logits.float()
    if bias is None:
        scores, merit = logits.softmax(-1), logits.detach()
    else:
        scores = logits.sigmoid()
        merit = _in_best_groups(scores.detach() + bias, groups, kept_groups)
    chosen = choose(merit, top_k)
    weights = scores.gather(-1, chosen)
    if normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale, chosen


def choose(merit: Tensor, count: int) -> Tensor:
    # `topk` leaves ties to the device, and BF16 logits tie often.
    return merit.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _in_best_groups(merit: Tensor, groups: int, kept: int) -> Tensor:
    if kept >= groups:
        return merit
    by_group = merit.unflatten(-1, (groups, -1))
    best_two = by_group.sort(dim=-1).values[..., -2:].sum(-1)
    is_kept = (choose(best_two, kept)[..., None] == torch.arange(groups, device=merit.device)).any(
        1
    )
    return by_group.where(is_kept[..., None], -torch.inf).flatten(-2)
