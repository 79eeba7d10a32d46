"""Check that the kernels and three training steps give the same bits again."""

from attrs import frozen

import harness
from harness.config import Gate, Kernels, Runtime
from harness.gates.staging import gate_stage


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    repeat: Gate


def main() -> None:
    with harness.stage(Config) as run:
        seed, table = run.config.repeat.seed, "artifacts/repeat/figures.csv"
        gate_stage(run, "repeat", seed, tiny="artifacts/build", table=table)


if __name__ == "__main__":
    main()
