"""All that harness knows of one family of models. CONTRIBUTING.md shows how to add one."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

from attrs import frozen
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.errors import UsageError
from harness.kernels.attention import attention_backend
from harness.kernels.binding import bind_shared, route_attention
from harness.kernels.bound import Bound
from harness.kernels.experts import is_experts
from harness.kernels.packages import pytorch_alone
from harness.kernels.portable import PORTABLE
from harness.kernels.usage import Usage
from harness.models.shapes import Shapes

_AS_IN_EXPERTS = ("gate_proj", "up_proj", "down_proj")


@frozen
class VisionTower:
    """What lies beside the text model in a multimodal checkpoint."""

    name: str
    targets: re.Pattern[str]
    """The entries of PEFT's `target_modules` that can only mean its layers."""


@frozen
class ModelFamily(ABC):
    """The defaults are those of a decoder whose only kernel is attention."""

    lacking: frozenset[str] = frozenset()
    """Those of the family's kernels that the model in hand has no layer for."""

    name: ClassVar[str]
    types: ClassVar[tuple[str, ...]] = ()
    """The `model_type` of each config that it takes."""
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """For each `model.preset`, the values of its published config.json that matter to the proxy."""
    vision_tower: ClassVar[VisionTower | None] = None
    key_mapping: ClassVar[Mapping[str, str]] = {}
    """From the names in a multimodal checkpoint to the text model's, if transformers has none."""
    paired_blocks: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the Attention and MLP classes that also work on one rank's share of the heads."""
    fp32_aware: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the classes that are written for FP32 tensors inside a BF16 model."""
    not_adapted: ClassVar[Mapping[str, str]] = {}
    """Linear layers that take no LoRA, each with the reason."""
    row_limits: ClassVar[tuple[str, ...]] = ("max_position_embeddings",)
    """The config's values that no row may be longer than."""
    shipped_attention: ClassVar[str] = "sdpa"
    """The implementation in transformers that computes what the model was trained with."""
    fuses_attention: ClassVar[bool] = False
    """Whether its heads are so wide that our attention kernel is faster than PyTorch's."""
    is_ported: ClassVar[bool] = False
    """Its checkpoints come with model code of their own, in place of which transformers' runs."""
    is_bound: ClassVar[bool] = True
    """Whether the model runs on kernels that are gated one by one."""

    def accepts(self, config: Mapping[str, Any]) -> bool:
        """Whether the model with this config.json is of this family."""
        return not model_types(config).isdisjoint(self.types)

    def lacks(self, config: Mapping[str, Any]) -> set[str]:
        """Gives `lacking`, for a config.json as it is published or as transformers writes it."""
        return set()

    @abstractmethod
    def write_proxy(
        self, base: Path, config: Any, folder: Path, device: str, seed: int, *, remote_code: bool
    ) -> Shapes:
        """Save a few layers with the head sizes of the base's text `config`, and random weights."""

    def write_preset(
        self, values: Mapping[str, Any], folder: Path, device: str, seed: int
    ) -> Shapes:
        config = preset_config(values)
        return self.write_proxy(folder, config, folder, device, seed, remote_code=False)

    def require_trainable(self, config: Any) -> None:  # noqa: B027 - most take all that they accept
        """Raise a `UsageError` if the gates cannot cover the model with this whole config."""

    def kernels(self, use: str) -> dict[str, str]:
        """The back end of each kernel that it has besides attention, for this `kernels.use`."""
        return {}

    def bind_layers(self, bound: Bound) -> AbstractContextManager[None]:
        """Inside, its layers call `bound` for those kernels."""
        return nullcontext()

    def prepare(self, model: Any) -> None:
        """From now on the model runs only inside `bind` or `as_shipped`."""
        route_attention(model)

    def lora_targets(self, backbone: nn.Module) -> list[str]:
        """PEFT's `target_modules`. By default, every linear layer."""
        from transformers.pytorch_utils import Conv1D

        # Given those names bare, PEFT would adapt the routed experts as well.
        qualified = _AS_IN_EXPERTS if any(map(is_experts, backbone.modules())) else ()
        layers = (n for n, m in backbone.named_modules() if isinstance(m, nn.Linear | Conv1D))
        paths = (path for name in layers if (path := name.split("."))[-1] not in self.not_adapted)
        return sorted({".".join(path[-2 if path[-1] in qualified else -1 :]) for path in paths})

    def own_kernels(self, use: str) -> dict[str, str]:
        return {name: how for name, how in self.kernels(use).items() if name not in self.lacking}

    def backends(
        self, use: str, device: str, precision: str, delta: str | None = None
    ) -> dict[str, str]:
        """The back end of each of the model's kernels, for `kernels.use` and `train.delta`.

        Scoring has a layer of its own, and gives no `delta`.
        """
        chosen = self.own_kernels(use)
        if self.is_bound and "capped_attention" not in chosen and "attention" not in self.lacking:
            may_fuse = self.fuses_attention
            chosen["attention"] = attention_backend(use, device, precision, may_fuse=may_fuse)
        if delta and use == PORTABLE:
            return chosen | {"lora": PORTABLE}
        return chosen | ({"lora": "fused"} if delta == "fused" else {})

    @contextmanager
    def bind(self, backends: Mapping[str, str], device: str) -> Iterator[Usage]:
        """For whole rows, right-padded or packed, with no cache. Call `require_ran` afterwards."""
        with bind_shared(backends, device) as bound, self.bind_layers(bound):
            yield bound.usage

    @contextmanager
    def as_shipped(self, model: Any) -> Iterator[None]:
        """The model's own calls, to its own PyTorch functions, with none of our binding between."""
        config = model.config
        before = config._attn_implementation, config._experts_implementation
        config._attn_implementation = self.shipped_attention
        config._experts_implementation = "eager"
        try:
            with pytorch_alone(), sdpa_kernel(SDPBackend.MATH):
                yield
        finally:
            config._attn_implementation, config._experts_implementation = before


def preset_config(values: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    if values["model_type"] not in CONFIG_MAPPING:
        raise UsageError(f"this version of transformers has no {values['model_type']}: upgrade it")
    return AutoConfig.for_model(**copy.deepcopy(dict(values)))


def model_types(config: Mapping[str, Any]) -> set[str]:
    """The model's own, and that of the text model inside it."""
    parts = (config, config.get("text_config"))
    return {str(part.get("model_type")) for part in parts if isinstance(part, Mapping)}
