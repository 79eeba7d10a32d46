"""All that harness knows of one family of models. CONTRIBUTING.md shows how to add one."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from attrs import frozen
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.kernels.backends import attention_backend
from harness.kernels.binding import Usage, bind_shared
from harness.models.shapes import Shapes


@frozen
class VisionTower:
    """What lies beside the text model in a multimodal checkpoint."""

    name: str
    targets: re.Pattern[str]
    """The entries of PEFT's `target_modules` that can only mean its layers."""


@frozen
class ModelFamily(ABC):
    """The defaults are those of a decoder whose only kernel is attention."""

    presets: ClassVar[Mapping[str, Shapes]] = {}
    """The published head shapes of each `model.preset` that `write_preset` builds."""
    vision_tower: ClassVar[VisionTower | None] = None
    paired_blocks: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the Attention and MLP classes that also work on one rank's share of the heads."""
    fp32_aware: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the classes that are written for FP32 tensors inside a BF16 model."""

    @abstractmethod
    def accepts(self, config: Mapping[str, Any]) -> bool:
        """Whether the model with this config.json is of this family."""

    @abstractmethod
    def write_proxy(
        self, base: Path, config: Any, folder: Path, device: str, seed: int, *, remote_code: bool
    ) -> Shapes:
        """Save a few layers with the head sizes of the base's text `config`, and random weights."""

    def write_preset(self, shapes: Shapes, folder: Path, seed: int) -> None:
        raise NotImplementedError(f"{self} has no presets")

    def require_trainable(self, config: Any) -> None:  # noqa: B027 - most take all that they accept
        """Raise a `UsageError` if the gates cannot cover the model with this whole config."""

    def kernels(self, use: str) -> dict[str, str]:
        """The back end of each kernel that it has besides attention, for this `kernels.use`."""
        return {}

    def bind_layers(self, usage: Usage, device: str) -> AbstractContextManager[None]:
        """Inside, its layers call the back ends of `usage` for those kernels."""
        return nullcontext()

    def transformers_layers(self) -> AbstractContextManager[None]:
        """Inside, its layers call transformers' PyTorch functions, whatever else is installed."""
        return nullcontext()

    def lora_targets(self, backbone: nn.Module) -> list[str]:
        """PEFT's `target_modules`. By default, every linear layer."""
        from transformers.pytorch_utils import Conv1D

        layers = (n for n, m in backbone.named_modules() if isinstance(m, nn.Linear | Conv1D))
        return sorted({name.rpartition(".")[2] for name in layers})

    @property
    def has_own_kernels(self) -> bool:
        return bool(self.kernels("torch"))

    def backends(
        self, use: str, device: str, precision: str, delta: str = "peft"
    ) -> dict[str, str]:
        """The back end of each of the model's kernels, for `kernels.use` and `train.delta`."""
        chosen = self.kernels(use) | {"attention": attention_backend(device, precision)}
        return chosen | ({"lora": "fused"} if delta == "fused" else {})

    @contextmanager
    def bind(self, backends: Mapping[str, str], device: str) -> Iterator[Usage]:
        """For whole rows, right-padded or packed, with no cache. Call `require_ran` afterwards."""
        with bind_shared(backends, device) as usage, self.bind_layers(usage, device):
            yield usage

    @contextmanager
    def as_shipped(self, model: Any) -> Iterator[None]:
        """The model's own calls, to its own PyTorch functions, with none of our binding between."""
        routed, model.config._attn_implementation = model.config._attn_implementation, "sdpa"
        try:
            with self.transformers_layers(), sdpa_kernel(SDPBackend.MATH):
                yield
        finally:
            model.config._attn_implementation = routed


def model_types(config: Mapping[str, Any]) -> set[str]:
    """The model's own, and that of the text model inside it."""
    parts = (config, config.get("text_config"))
    return {str(part.get("model_type")) for part in parts if isinstance(part, Mapping)}


def draw_matrix(
    shape: torch.Size, generator: torch.Generator, *, embeds: bool = False
) -> torch.Tensor:
    # Where the layers' outputs drown the embedding, each layer multiplies the last one's rounding.
    deviation = 0.2 if embeds else 0.32 / math.sqrt(shape[1])
    return deviation * torch.randn(shape, generator=generator)
