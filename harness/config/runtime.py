"""The `runtime` section."""

from typing import Literal

from attrs import field, frozen

from harness.config.structuring import POSITIVE

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16"]


@frozen
class Runtime:
    device: Device = "cpu"
    threads: int = field(default=2, validator=POSITIVE)
    portable: bool = False
