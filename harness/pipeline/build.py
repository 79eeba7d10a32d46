"""Make the model that the gates run on: the tiny Qwen3.5, or a pretrained base's tiny twin."""

import math

from attrs import asdict, frozen

from harness.config import Model, Runtime
from harness.identity.packages import MODEL_PACKAGES
from harness.identity.weights import locate_tensors, weight_files
from harness.kernels.qwen import hide_fla
from harness.models.determinism import set_determinism
from harness.models.proxy import write_twin
from harness.models.tiny import PRESETS, build_tiny, save_tiny
from harness.receipts.external_inputs import BASE, base_folder
from harness.recording.stage import stage


@frozen
class Config:
    runtime: Runtime
    model: Model


def main() -> None:
    with stage(
        Config, packages=MODEL_PACKAGES, outside=lambda config: base_folder(config.model)
    ) as run:
        device, model = run.config.runtime.device, run.config.model
        set_determinism(run.config.runtime, model.seed)
        hide_fla()
        folder = run.output("artifacts/build")
        if base := run.outside.get(BASE):
            shapes = write_twin(base, folder, device, model.seed, remote_code=model.remote_code)
        else:
            shapes = PRESETS[model.preset].for_device(device)
            save_tiny(build_tiny(shapes, model.seed), shapes, folder)
        run.report(
            shapes=asdict(shapes),
            head_counts="reduced for a CPU, in the real ratios" if device == "cpu" else "real",
            parameters=sum(
                math.prod(tensor.shape) for tensor in locate_tensors(weight_files(folder)).values()
            ),
        )
