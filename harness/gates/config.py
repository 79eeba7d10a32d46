"""The `parity` and `repeat` sections of params.yaml."""

from attrs import field, frozen

from harness.config.structuring import SEED


@frozen
class Gate:
    seed: int = field(default=0, validator=SEED)
