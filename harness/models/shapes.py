"""The head sizes and counts at which kernels are gated."""

import json
import math
from pathlib import Path

from attrs import evolve, fields_dict, frozen

from harness.errors import UsageError

SHAPES_FILE = "shapes.json"
"""In the proxy of a base whose config.json has other names for them."""
_FULL_WIDTH, _REDUCED_WIDTH = 1024, 256


@frozen
class Shapes:
    """Named as in config.json. A kernel that the base lacks is gated at Qwen3.5-9B's sizes."""

    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 256
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    hidden_size: int = _FULL_WIDTH

    @property
    def conv_channels(self) -> int:
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * self.linear_value_head_dim

    def for_device(self, device: str) -> "Shapes":
        """On a CPU the head counts shrink, keeping their ratios and the real head sizes."""
        if device != "cpu":
            return evolve(self, hidden_size=_FULL_WIDTH)
        attention = math.gcd(self.num_attention_heads, self.num_key_value_heads)
        linear = math.gcd(self.linear_num_key_heads, self.linear_num_value_heads)
        return evolve(
            self,
            num_attention_heads=self.num_attention_heads // attention,
            num_key_value_heads=self.num_key_value_heads // attention,
            linear_num_key_heads=self.linear_num_key_heads // linear,
            linear_num_value_heads=self.linear_num_value_heads // linear,
            hidden_size=_REDUCED_WIDTH,
        )


def read_shapes(folder: Path) -> Shapes:
    """From a checkpoint's config.json alone; a multimodal wrapper's text model counts."""
    path = folder / (SHAPES_FILE if (folder / SHAPES_FILE).exists() else "config.json")
    try:
        config = json.loads(path.read_bytes())
        text = config.get("text_config") or config
        values = {name: text.get(name) for name in fields_dict(Shapes)}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, AttributeError) as error:
        raise UsageError(f"{path} is not a model config: {error}") from error
    if bad := [name for name, value in values.items() if type(value) is not int or value < 1]:
        raise UsageError(
            f"{path} is not a Qwen3.5-style config: it has no positive {', '.join(bad)}"
        )
    shapes = Shapes(**values)
    if (
        shapes.num_attention_heads % shapes.num_key_value_heads
        or shapes.linear_num_value_heads % shapes.linear_num_key_heads
    ):
        raise UsageError(f"{path}: the heads do not divide evenly among the key heads")
    return shapes
