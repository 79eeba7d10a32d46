"""Trading time for memory: activations that are computed again for the backward."""

from functools import partial

from torch.utils.checkpoint import checkpoint

from harness.errors import UsageError
from harness.models.classifier import Classifier


def recompute_layers(model: Classifier) -> None:
    """Gradient checkpointing: keep each layer's input alone, and run it again for the backward."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if not layers:
        raise UsageError("train.gradient_checkpointing: this base marks no layer for it")
    for layer in layers:
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
