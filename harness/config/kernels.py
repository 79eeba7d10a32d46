"""The `kernels` section."""

from typing import Literal

from attrs import field, frozen

from harness.config.runtime import Runtime
from harness.config.structuring import DISTINCT, NAMES, NOT_EMPTY, Invalid

Backend = Literal["torch", "fla"]
Kernel = Literal[
    "gdn",
    "conv",
    "attention",
    "capped_attention",
    "sparse_attention",
    "gated_conv",
    "kda",
    "ssd",
    "gated_norm",
    "routing",
    "experts",
    "mamba3",
    "delta",
    "norm",
    "glu",
    "nf4",
    "lora",
]
Arithmetic = Literal["native", "peft", "merged"]


@frozen
class Kernels:
    check: tuple[Kernel, ...] = field(default=(), validator=NAMES)
    """Gated as well as those that the base uses."""
    backends: tuple[Backend, ...] = field(default=("torch", "fla"), validator=DISTINCT)
    use: Backend = "torch"
    plan: str | None = field(default=None, validator=NOT_EMPTY)

    def __attrs_post_init__(self) -> None:
        if self.use not in self.backends:
            raise Invalid("use", f"{self.use!r} is not gated: add it to kernels.backends")

    def in_use(self, runtime: Runtime) -> str:
        """`use`, or the portable back ends in its place."""
        if runtime.portable and (self.use != "torch" or self.plan):
            key = "kernels.plan" if self.use == "torch" else "kernels.use"
            raise Invalid(key, "runtime.portable has kernels of its own: leave this out")
        return "portable" if runtime.portable else self.use
