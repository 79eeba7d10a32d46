"""Check the kernels and the tiny model against their references."""

from attrs import field, frozen

from harness.config import Kernels, Model, Runtime, TaskAlone
from harness.gates.config import Gate
from harness.gates.stage import gate_stage
from harness.training.config import GatedTraining


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    data: TaskAlone
    model: Model
    parity: Gate
    train: GatedTraining = field(factory=GatedTraining)


def main() -> None:
    gate_stage(Config, "parity")
