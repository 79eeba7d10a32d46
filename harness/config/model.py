"""The `model` section."""

from typing import Literal

from attrs import field, frozen

from harness.config.structuring import NOT_EMPTY, SEED, Invalid

TINY, TINY_VOCABULARY = "tiny", 2048

Preset = Literal[
    "qwen3.5-9b",
    "qwen3.5-0.8b",
    "qwen3.5-35b-a3b",
    "qwen3-next-80b-a3b",
    "qwen3-30b-a3b",
    "kimi-linear-48b-a3b",
    "granite-4.0-h-tiny",
    "nemotron-3-nano-30b-a3b",
    "falcon-h1-3b",
    "lfm2-1.2b",
    "gemma-2-2b",
    "gemma-3-4b",
    "mistral-7b",
    "olmo-hybrid-7b",
    "qwen4",
]
Family = Literal["auto", "generic"]
GENERIC = "generic"
BaseFormat = Literal["nf4", "bf16"]


@frozen
class Model:
    base: str = field(default=TINY, validator=NOT_EMPTY)
    revision: str | None = field(default=None, validator=NOT_EMPTY)
    """With one, `base` is a name on the hub."""
    remote_code: bool = False
    round_to_bf16: bool = False
    quantize: Literal["nf4"] | None = None
    family: Family = "auto"
    preset: Preset = "qwen3.5-9b"
    seed: int = field(default=0, validator=SEED)

    @property
    def is_generic(self) -> bool:
        return self.family == GENERIC

    def __attrs_post_init__(self) -> None:
        if self.base == TINY and self.revision:
            raise Invalid("revision", "the tiny base has none: name a hub model in model.base")
