"""The fused delta layer with a backward, for training: its forward is the one that scores."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from harness.errors import UsageError
from harness.kernels.ops import delta_fused
from harness.kernels.ops.delta import Factors
from harness.kernels.ops.lora_backward import RANK_BLOCK, AdaptedLinears, GatedLinear
from harness.kernels.ops.pointwise import as_rows, require_frozen
from harness.kernels.recomputing import cheap_part

Results = tuple[Tensor, Tensor]
"""Room for a layer's output, and for the `scale·x·Aᵀ` that its backward needs."""
Glu = Callable[[Tensor, Tensor], Tensor]


def adapted_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float,
    bias: Tensor | None = None,
    dropped: Tensor | None = None,
    into: Results | None = None,
) -> Tensor:
    """`x·Wᵀ + scale·(x·Aᵀ)·Bᵀ + bias`, rounded once. The delta reads `dropped`, if it is given."""
    require_frozen("lora", weight, bias)
    out, low = into or empty_results(x, b)
    (out,) = AdaptedLinears.apply(x, dropped, (out,), (low,), (weight,), scale, a, b)
    # Filled only now: recomputing stops at the last tensor that is saved, and so skips the
    # product of its last linear layer, which the backward never reads.
    with torch.no_grad():
        rows, target = x.reshape(-1, x.shape[-1]), out.detach().view(-1, len(weight))
        # The optimizer may write the factors where no version counter sees it, so pack each time.
        packed = delta_fused.pack_in_one_launch(Factors(a, b, scale), x.dtype)
        source = None if dropped is None else as_rows(dropped)
        kept = low if len(a) <= RANK_BLOCK else None  # above it, the backward makes its own
        delta_fused.fused(rows, weight, packed, bias, target, source=source, kept=kept)
    return out


def empty_results(x: Tensor, b: Tensor) -> Results:
    return x.new_empty(*x.shape[:-1], len(b)), x.new_empty(x.shape[:-1].numel(), b.shape[1])


def join_backward(
    results: Sequence[Results],
    x: Tensor,
    weights: Sequence[Tensor],
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scale: float,
) -> tuple[Tensor, ...]:
    """The outputs that several layers made of one `x` without autograd, with a single backward.

    Apart, each layer would read `x` twice, and write a gradient that is then added to the others.
    """
    require_frozen("lora", *weights)
    outputs, lows = zip(*results, strict=True)
    return AdaptedLinears.apply(x, None, outputs, lows, tuple(weights), scale, *a, *b)


def gated_linear(
    fill: Callable[[Results], object],
    gate: Tensor,
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float,
) -> Tensor:
    """A layer on `x·silu(gate)`, which `fill` computes, with one backward for the two."""
    require_frozen("lora", weight)
    out, low = empty_results(x, b)
    out = GatedLinear.apply(gate, x, a, b, (out, low), weight, scale)
    with torch.no_grad():  # last, as in `adapted_linear`
        fill((out.detach(), low))
    return out


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A frozen output layer, whose FP32 sums are not rounded."""
    require_frozen("lora", weight, bias)
    return _WideLinear.apply(x, weight, bias)


def peft_forward(layer: Any, x: Tensor, into: Results | None = None) -> Tensor:
    """For PEFT's own LoRA layer, with the one plain adapter that training gives it."""
    require_bf16(x, layer.base_layer.weight)
    return adapted_linear(x, *peft_arguments(layer, x), into)


def peft_arguments(
    layer: Any, x: Tensor
) -> tuple[Tensor, Tensor, Tensor, float, Tensor | None, Tensor | None]:
    """Those of `adapted_linear`, from the weight to the dropped input."""
    dropped = dropout(x) if (dropout := _dropout(layer)) else None
    return *_parts(layer), layer.base_layer.bias, dropped


def project(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    """Where the fused layer is bound, `joined_projections` takes this function's place."""
    return tuple(layer(x) for layer in layers)


def joined_projections(x: Tensor, *layers: Any) -> tuple[Tensor, ...]:
    if not all(map(_can_join, layers)):
        return tuple(layer(x) for layer in layers)
    weights, a, b, scales = zip(*map(_parts, layers), strict=True)
    (scale,), results = set(scales), [empty_results(x, factor) for factor in b]
    with torch.no_grad():
        for layer, own in zip(layers, results, strict=True):
            layer(x, into=own)
    return join_backward(results, x, weights, a, b, scale)


def project_gated(layer: Any, glu: Glu, gate: Tensor, x: Tensor) -> Tensor:
    """Where the fused layer is bound, `joined_with_glu` takes this function's place."""
    return _apart(layer, glu, gate, x)


def joined_with_glu(layer: Any, glu: Glu, gate: Tensor, x: Tensor) -> Tensor:
    if not _can_join(layer) or max(layer.r.values()) > RANK_BLOCK:
        return _apart(layer, glu, gate, x)
    return gated_linear(lambda into: layer(glu(gate, x), into=into), gate, x, *_parts(layer))


def _apart(layer: Any, glu: Glu, gate: Tensor, x: Tensor) -> Tensor:
    return cheap_part(lambda gate, x: layer(glu(gate, x)), gate, x)


def _can_join(layer: Any) -> bool:
    """Under dropout each delta reads an input of its own, so there is nothing to share."""
    return hasattr(layer, "lora_A") and not _dropout(layer)


def _parts(layer: Any) -> tuple[Tensor, Tensor, Tensor, float]:
    (name,), weight = layer.active_adapters, layer.base_layer.weight
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    return weight.T if layer.fan_in_fan_out else weight, a, b, layer.scaling[name]


def _dropout(layer: Any) -> torch.nn.Dropout | None:
    (dropout,) = layer.lora_dropout.values()
    return dropout if dropout.training and isinstance(dropout, torch.nn.Dropout) else None


def project_logits(layer: Any, hidden: Tensor) -> Tensor:
    """Where the fused layer is bound, `fused_logits` takes this function's place."""
    return layer(hidden).float()


def fused_logits(layer: Any, hidden: Tensor) -> Tensor:
    require_bf16(hidden, layer.weight)
    return wide_linear(hidden, layer.weight, layer.bias)


def require_bf16(x: Tensor, weight: Tensor) -> None:
    if x.is_cuda and not x.dtype == weight.dtype == torch.bfloat16:
        raise UsageError(
            f"the fused layer multiplies BF16 by BF16, and this base has {x.dtype} by "
            f"{weight.dtype}: set train.delta: peft, or model.round_to_bf16: true"
        )


class _WideLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(*x.shape[:-1], len(weight), dtype=torch.float32)
        delta_fused.fused(x.reshape(-1, x.shape[-1]), weight, None, bias, out.view(-1, len(weight)))
        ctx.save_for_backward(weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return dy.to(weight.dtype) @ weight, None, None
