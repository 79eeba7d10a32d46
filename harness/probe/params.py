"""All of params.yaml, which only the probe reads."""

from attrs import field, fields_dict, frozen

from harness.config import Data, Kernels, Model, Runtime
from harness.config.structuring import Invalid, structure
from harness.evaluation.config import Evaluate
from harness.export.config import STAGE_COMMAND, Export
from harness.gates.config import Gate
from harness.project.dvc_yaml import Project
from harness.project.params import PARAMS_FILE, read_mapping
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
    export: Export = field(factory=Export)

    def __attrs_post_init__(self) -> None:
        if self.kernels.use == "fla" and self.runtime.device == "cpu":
            raise Invalid("kernels.use", "on a CPU, fla is only interpreted: train with 'torch'")
        self.kernels.in_use(self.runtime)
        self.train.require_arithmetic(self.runtime)
        self.train.require_validation_rows(self.data)
        self.evaluate.require_possible(self.runtime, self.data)
        self.evaluate.require_possible_on(self.model, sharded=self.train.shard_base)
        if self.model.quantize and self.runtime.portable:
            raise Invalid("model.quantize", "this setting cannot go with runtime.portable")


def read_params(project: Project) -> Params:
    """The typed sections, leaving out those that only a stage of the user's own reads."""
    declared = {key.split(".")[0] for stage in project.stages.values() for key in stage.params}
    theirs = declared - fields_dict(Params).keys()
    if not any(STAGE_COMMAND in stage.command for stage in project.stages.values()):
        theirs |= declared & {"export"}  # a project may have had such a section before we did
    values = read_mapping(project.root / PARAMS_FILE)
    return structure({key: value for key, value in values.items() if key not in theirs}, Params)
