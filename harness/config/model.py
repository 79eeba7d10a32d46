"""The `model` section."""

from typing import Literal

from attrs import field, frozen

from harness.config.structuring import NOT_EMPTY, SEED, Invalid

TINY, TINY_VOCABULARY = "tiny", 2048

Preset = Literal["qwen3.5-9b", "qwen3.5-0.8b"]


@frozen
class Model:
    base: str = field(default=TINY, validator=NOT_EMPTY)
    revision: str | None = field(default=None, validator=NOT_EMPTY)
    """With one, `base` is a name on the hub."""
    remote_code: bool = False
    round_to_bf16: bool = False
    preset: Preset = "qwen3.5-9b"
    seed: int = field(default=0, validator=SEED)

    def __attrs_post_init__(self) -> None:
        if self.base == TINY and self.revision:
            raise Invalid("revision", "the tiny base has none: name a hub model in model.base")
