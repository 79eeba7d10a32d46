"""The `export` section of params.yaml."""

from typing import Literal

from attrs import field, frozen

from harness.config.structuring import Invalid, must

STAGE_COMMAND = "python -m harness.pipeline.export"


@frozen
class Export:
    format: Literal["peft", "merged", "gguf-lora", "gguf"] = "peft"
    quantize: Literal["q8_0", "q4_k_m"] | None = None
    max_drop: float = field(default=0.02, validator=must(lambda x: 0 <= x <= 1, "from 0 to 1"))

    @property
    def is_gguf(self) -> bool:
        return self.format.startswith("gguf")

    def __attrs_post_init__(self) -> None:
        if self.quantize and not self.is_gguf:
            raise Invalid("quantize", f"only GGUF is quantized, and the format is {self.format}")
