"""A mixture of experts, once the tokens are routed: gather, two products, and a weighted sum.

Nothing is added by atomics. A token's experts are summed in the order in which they were chosen.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import linear, silu

from harness.errors import UsageError
from harness.kernels.ops import experts_fused, pointwise
from harness.kernels.ops.delta import Factors, composed

Activation = Literal["swiglu", "relu2"]


@frozen(eq=False)
class Stack:
    """One linear layer of every expert."""

    weight: Tensor
    """(experts, outputs, inputs), frozen."""
    factors: Factors | None = None
    """Its LoRA: `a` is (experts, rank, inputs), and `b` is (experts, outputs, rank)."""
    native: bool = False
    """Sum the product and the delta in FP32 and round once, as scoring does. It has no backward."""


class Sorted:
    """The pairs of a token and one of its experts, sorted by expert and then by token."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        by_expert, order = chosen.flatten().int().sort(stable=True)
        self.tokens = order // chosen.shape[1]
        self.places = order.argsort().view(chosen.shape)
        """Where each of `chosen` went."""
        numbers = torch.arange(experts, device=chosen.device, dtype=torch.int32)
        self.ends = torch.searchsorted(by_expert, numbers, right=True, out_int32=True)

    @cached_property
    def sizes(self) -> list[int]:
        """This waits for the device."""
        if self.ends.is_cuda and torch.cuda.is_current_stream_capturing():
            raise UsageError(
                "a CUDA graph cannot hold these experts, which run one by one: turn graphs off"
            )
        return self.ends.diff(prepend=self.ends.new_zeros(1)).tolist()


def looped(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Stack, down: Stack, activation: Activation
) -> Tensor:
    """`x` is (tokens, width); `chosen` and `weights` are (tokens, top_k). One product an expert."""
    pairs = Sorted(chosen, len(up.weight))
    # Each copy is read once, so the backward sums a token's gradients in their order too.
    copies = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
    hidden = _one_by_one(copies.index_select(0, pairs.places.flatten().argsort()), up, pairs)
    if activation == "swiglu":
        gate, value = hidden.chunk(2, dim=-1)
        hidden = silu(gate) * value
    else:
        hidden = hidden.relu().square()
    outputs = _one_by_one(hidden, down, pairs).index_select(0, pairs.places.flatten())
    return (outputs.unflatten(0, chosen.shape) * weights.float()[..., None]).sum(1).to(x.dtype)


def grouped(
    x: Tensor, chosen: Tensor, weights: Tensor, up: Stack, down: Stack, activation: Activation
) -> Tensor:
    """As `looped`, with one grouped product a layer, and the gather and the sum in Triton."""
    pairs = Sorted(chosen, len(up.weight))
    hidden = _all_at_once(experts_fused.gather(x, pairs.tokens, pairs.places), up, pairs)
    if activation == "swiglu":
        hidden = pointwise.glu(*hidden.chunk(2, dim=-1), silu=True)
    else:
        hidden = hidden.relu().square()
    return experts_fused.weighted_sum(_all_at_once(hidden, down, pairs), pairs.places, weights)


def mix(backend: str, *arguments: Any) -> Tensor:
    return (grouped if backend == "fused" else looped)(*arguments)


def forward(
    layer: Any,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    adapted: Mapping[str, Stack] | None = None,
) -> Tensor:
    """For transformers' layer of experts. `adapted` has stacks in place of its parameters."""
    names = stack_names(layer)
    up, down = ((adapted or {}).get(name) or Stack(getattr(layer, name)) for name in names)
    return run(x, chosen, weights, up, down, activation_of(layer))


def run(*arguments: Any) -> Tensor:
    """Where the experts are bound, their back end takes this function's place."""
    return looped(*arguments)


def is_experts(module: Any) -> bool:
    return getattr(getattr(module, "down_proj", None), "ndim", None) == 3


def stack_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if hasattr(layer, "gate_up_proj") else "up_proj", "down_proj"


def activation_of(layer: Any) -> Activation:
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    is_plain = getattr(layer, "is_concatenated", False) and not any(
        getattr(layer, trait, False) for trait in unusual
    )
    gating = getattr(getattr(layer, "_apply_gate", None), "__name__", None)
    function = type(getattr(layer, "act_fn", None)).__name__
    if is_plain and layer.has_gate and gating == "_default_apply_gate" and "SiLU" in function:
        return "swiglu"
    if is_plain and not layer.has_gate and "ReLUSquared" in function:
        return "relu2"
    raise UsageError(
        f"harness computes experts with SwiGLU or a squared ReLU, and no bias; those of "
        f"{type(layer).__name__} are of another kind"
    )


def _one_by_one(rows: Tensor, stack: Stack, pairs: Sorted) -> Tensor:
    pointwise.require_frozen("experts", stack.weight)
    own: list[Factors | None] = [None] * len(stack.weight)
    if factors := stack.factors:
        own = [Factors(a, b, factors.scale) for a, b in zip(factors.a, factors.b, strict=True)]
    outputs = []
    for index, (x, delta) in enumerate(zip(rows.split(pairs.sizes), own, strict=True)):
        if not len(x):
            continue
        weight = stack.weight[index]
        if stack.native:
            y = composed(x, weight, delta, None, x.new_empty(len(x), len(weight)))
        else:
            y = linear(x, weight)
            if delta:  # as PEFT's linear layer computes it
                y = (y + linear(linear(x.float(), delta.a), delta.b) * delta.scale).to(y.dtype)
        outputs.append(y)
    return torch.cat(outputs)


def _all_at_once(rows: Tensor, stack: Stack, pairs: Sorted) -> Tensor:
    if stack.native:  # a grouped product cannot leave its sums in FP32
        return _one_by_one(rows, stack, pairs)
    y = experts_fused.frozen_product(rows, stack.weight, pairs.ends)
    return y + experts_fused.delta(rows, stack.factors, pairs.ends) if stack.factors else y
