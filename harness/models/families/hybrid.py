"""What the hybrid families share: a proxy with their layers between two of attention."""

from typing import Any, ClassVar

from attrs import evolve

from harness.models.families import proxy
from harness.models.families.decoder import Decoder, attention_shapes
from harness.models.shapes import Shapes

_DELTA_NET = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


class Hybrid(Decoder):
    paired_blocks: ClassVar[tuple[str, ...]] = ()
    # A LoRA weight lies upstream of each of their layers, so a wrong backward shows in a gradient.
    proxy_layers: ClassVar[tuple[str, ...]] = (
        "full_attention",
        "linear_attention",
        "linear_attention",
        "full_attention",
    )

    def real_shapes(self, config: Any) -> Shapes:
        """By default, of attention and of any Gated DeltaNet."""
        sizes = {name: getattr(config, name) for name in _DELTA_NET if hasattr(config, name)}
        return evolve(attention_shapes(config), **sizes)

    def shapes(self, config: Any, device: str) -> Shapes:
        return self.real_shapes(config).for_device(device)

    def proxy_settings(self, config: Any, shapes: Shapes) -> dict[str, Any]:
        sizes = {name: getattr(shapes, name) for name in _DELTA_NET if hasattr(config, name)}
        settings = proxy.common_settings(shapes, list(self.proxy_layers))
        if not self.proxy_layers:
            del settings["layer_types"]
        return settings | sizes | {"head_dim": shapes.head_dim}
