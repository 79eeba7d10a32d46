"""Check the kernels and the tiny model against their references."""

from attrs import frozen

from harness.config import Gate, Kernels, Model, Runtime, TaskAlone
from harness.gates.staging import gate_stage
from harness.receipts.named import plan_file
from harness.receipts.recording import stage


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    data: TaskAlone
    model: Model
    parity: Gate


def main() -> None:
    with stage(Config, outside=lambda config: plan_file(config.kernels)) as run:
        seed, table = run.config.parity.seed, "artifacts/parity/figures.csv"
        gate_stage(run, "parity", seed, tiny="artifacts/build", table=table)
