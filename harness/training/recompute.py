"""Trading time for memory: activations that are computed again for the backward."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.errors import UsageError
from harness.kernels.recomputing import recomputed, selectively
from harness.models.heads import ModelWithHead

Recompute = Literal["full", "selective", "none"]
"""How much of a layer runs again: all of it, the parts between its linear layers, or nothing."""
_CALLED_THROUGH = {"full": recomputed, "selective": selectively}


def layers_of(model: ModelWithHead) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if not layers:
        raise UsageError(
            "this base marks no layer for recomputing: "
            "leave out train.gradient_checkpointing and train.memory_gib"
        )
    return layers


def recompute_layers(model: ModelWithHead) -> None:
    """Gradient checkpointing: keep each layer's input alone, and run it again for the backward."""
    for layer in layers_of(model):
        vars(layer).pop("forward", None)
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)


def set_recomputing(model: ModelWithHead, choice: Recompute | Sequence[Recompute]) -> None:
    """For all layers, or for each. A receipt does not count the kernel calls that this adds."""
    layers = layers_of(model)
    by_layer = [choice] * len(layers) if isinstance(choice, str) else choice
    for layer, how in zip(layers, by_layer, strict=True):
        vars(layer).pop("forward", None)
        if how != "none":
            vars(layer)["forward"] = partial(_CALLED_THROUGH[how], layer.forward)
