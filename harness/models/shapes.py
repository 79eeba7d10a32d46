"""The head sizes and counts at which kernels are gated."""

import json
import math
from pathlib import Path
from typing import Any

import cattrs
from attrs import asdict, evolve, fields, frozen

from harness.errors import UsageError

SHAPES_FILE = "shapes.json"
"""In the proxy of a base whose config.json has other names for them."""
_FULL_WIDTH, _REDUCED_WIDTH = 1024, 256


@frozen
class Mamba:
    """A Mamba-2 layer. The defaults are those of Granite 4.0 H Tiny."""

    heads: int = 48
    head_dim: int = 64
    state_size: int = 128
    groups: int = 1

    def for_device(self, device: str) -> "Mamba":
        if device != "cpu":
            return self
        groups = min(self.groups, 2)
        return evolve(self, heads=min(self.heads // self.groups, 2) * groups, groups=groups)


@frozen
class Experts:
    """A layer of routed experts. The defaults are those of Qwen3.5-35B-A3B."""

    count: int = 256
    top_k: int = 8
    hidden_size: int = 2048
    intermediate_size: int = 512


@frozen
class Shapes:
    """Named as in config.json. A kernel that the base lacks is gated at the defaults' sizes."""

    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 256
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    hidden_size: int = _FULL_WIDTH
    v_head_dim: int | None = None
    """Of attention's values, where they are narrower than its keys."""
    attn_logit_softcapping: float | None = None
    mamba: Mamba | None = None
    experts: Experts | None = None

    @property
    def conv_channels(self) -> int:
        if mamba := self.mamba:
            return mamba.heads * mamba.head_dim + 2 * mamba.groups * mamba.state_size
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
            mamba=self.mamba and self.mamba.for_device(device),
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self, filter=lambda _, value: value is not None)


def read_shapes(folder: Path) -> Shapes:
    """From a proxy, or from a Qwen3.5-style config.json alone, whose text model counts."""
    path = folder / (SHAPES_FILE if (folder / SHAPES_FILE).exists() else "config.json")
    try:
        config = json.loads(path.read_bytes())
        text = config.get("text_config") or config
        values = {one.name: text.get(one.name) for one in fields(Shapes) if one.type is int}
        if bad := [name for name, value in values.items() if type(value) is not int or value < 1]:
            raise UsageError(
                f"{path} is not a Qwen3.5-style config: it has no positive {', '.join(bad)}"
            )
        shapes = cattrs.structure(text if path.name == SHAPES_FILE else values, Shapes)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, AttributeError, cattrs.BaseValidationError) as error:
        raise UsageError(f"{path} is not a model config: {error}") from error
    if (
        shapes.num_attention_heads % shapes.num_key_value_heads
        or shapes.linear_num_value_heads % shapes.linear_num_key_heads
    ):
        raise UsageError(f"{path}: the heads do not divide evenly among the key heads")
    return shapes
