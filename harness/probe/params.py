"""All of params.yaml, which only the probe reads."""

from attrs import field, frozen

from harness.config import Data, Kernels, Model, Runtime
from harness.config.structuring import Invalid
from harness.evaluation.config import Evaluate
from harness.gates.config import Gate
from harness.training.config import Train


@frozen
class Params:
    """The whole file. A stage's own config holds only the sections that it reads."""

    runtime: Runtime = field(factory=Runtime)
    kernels: Kernels = field(factory=Kernels)
    data: Data = field(factory=Data)
    model: Model = field(factory=Model)
    parity: Gate = field(factory=Gate)
    repeat: Gate = field(factory=Gate)
    train: Train = field(factory=Train)
    evaluate: Evaluate = field(factory=Evaluate)

    def __attrs_post_init__(self) -> None:
        if self.kernels.use == "fla" and self.runtime.device == "cpu":
            raise Invalid("kernels.use", "on a CPU, fla is only interpreted: train with 'torch'")
        self.evaluate.require_possible(self.runtime, self.data)
