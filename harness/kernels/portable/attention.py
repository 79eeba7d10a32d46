"""The `portable` back end of attention."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.kernels.portable.mode import as_one_operator
from harness.kernels.portable.sums import causal_product

_causal_product = as_one_operator(causal_product)


def attend(q: Tensor, k: Tensor, v: Tensor, unseen: Tensor) -> Tensor:
    """Each is (rows, heads, tokens, size). No token that is `unseen` moves a bit of the output."""
    # A group's queries go one after another, so that its keys and values are rounded once.
    keys, values, (*shape, size) = k.float().flatten(0, 1), v.float().flatten(0, 1), q.shape
    scores = q.float().reshape(len(keys), -1, size).bmm(keys.mT) * size**-0.5
    weights = scores.view(*shape, -1).masked_fill(unseen, -torch.inf).softmax(-1)
    return _Mix.apply(weights.view(scores.shape), values).view(*shape, -1).to(v.dtype)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(weights, values)
        return _causal_product(weights, values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        weights, values = ctx.saved_tensors
        return dy.bmm(values.mT), weights.mT.bmm(dy)
