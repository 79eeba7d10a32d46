"""The `train` section of params.yaml."""

import math
from typing import Literal

from attrs import field, frozen
from attrs.validators import optional

from harness.config import Precision, Runtime
from harness.config.structuring import FRACTION, POSITIVE, SEED, Invalid, must


@frozen
class Train:
    steps: int = field(default=150, validator=POSITIVE)
    batch: int = field(default=32, validator=POSITIVE)
    micro_batch: int = field(default=16, validator=POSITIVE)
    lr: float = field(default=3e-3, validator=must(lambda lr: 0 < lr <= 10, "above 0, up to 10"))
    warmup: float = field(default=0.1, validator=FRACTION)
    rank: int = field(default=8, validator=POSITIVE)
    alpha: int = field(default=16, validator=POSITIVE)
    dropout: float = field(default=0.0, validator=FRACTION)
    precision: Precision = "fp32"
    seed: int = field(default=0, validator=SEED)
    ranks: int = field(default=1, validator=POSITIVE)
    delta: Literal["peft", "fused"] = "peft"
    packing: bool = True
    gradient_checkpointing: bool = False
    memory_gib: float | None = field(default=None, validator=optional(POSITIVE))
    checkpoint_every: int = field(default=50, validator=POSITIVE)

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.precision != "bf16":
            raise Invalid("delta", "the fused layer needs train.precision: bf16")
        if self.memory_gib and self.gradient_checkpointing:
            raise Invalid(
                "memory_gib",
                "it chooses what to recompute: set train.gradient_checkpointing: false",
            )
        if self.ranks > (parts := math.ceil(self.batch / self.micro_batch)):
            raise Invalid("ranks", f"a step has only {parts} micro-batches to share out")

    def require_possible(self, runtime: Runtime) -> None:
        """Only the stage asks, for a frozen one keeps the settings of the GPU that it ran on."""
        if self.delta == "fused" and runtime.device == "cpu":
            raise Invalid("train.delta", "this setting needs runtime.device: cuda")
