"""The `evaluate` section of params.yaml."""

from typing import Literal

from attrs import field, frozen

from harness.config import Arithmetic, Data, Runtime
from harness.config.structuring import POSITIVE, Invalid, must


@frozen
class Evaluate:
    batch: int = field(default=64, validator=POSITIVE)
    arithmetic: Arithmetic = "native"
    delta: Literal["torch", "fused"] = "torch"
    graphs: bool = False
    extra_tokens: int = field(default=8, validator=must(lambda value: value >= 0, "0 or more"))
    """How far greedy decoding goes on after it has left the completion."""

    def __attrs_post_init__(self) -> None:
        if self.delta == "fused" and self.arithmetic != "native":
            raise Invalid("delta", "the fused kernel computes the native arithmetic only")

    def require_possible(self, runtime: Runtime, data: Data) -> None:
        if self.graphs and data.task != "classify":
            raise Invalid("evaluate.graphs", "it is for data.task: classify")
        if runtime.device == "cpu" and (self.graphs or self.delta == "fused"):
            key = "evaluate.graphs" if self.graphs else "evaluate.delta"
            raise Invalid(key, "this setting needs runtime.device: cuda")
