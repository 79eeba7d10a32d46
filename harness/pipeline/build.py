"""Make the model that the gates run on: the tiny base, or a small proxy of a pretrained one."""

import math

from attrs import frozen

from harness.config import Model, Runtime
from harness.identity.packages import MODEL_PACKAGES
from harness.identity.weights import locate_tensors, weight_files
from harness.kernels.packages import hide_fla
from harness.models.determinism import set_determinism
from harness.models.families import PRESETS, family_of
from harness.models.loading import read_text_config
from harness.receipts.external_inputs import BASE, base_folder
from harness.receipts.frozen import TINY_MODEL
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
        folder = run.output(TINY_MODEL)
        if base := run.outside.get(BASE):
            options = {"remote_code": model.remote_code}
            config = read_text_config(base, generic=model.is_generic, **options)
            family = family_of(base, generic=model.is_generic)
            shapes = family.write_proxy(base, config, folder, device, model.seed, **options)
        else:
            preset = PRESETS[model.preset]
            family = family_of(preset, generic=model.is_generic)
            shapes = family.write_preset(preset, folder, device, model.seed)
        run.report(
            family=family.name,
            shapes=shapes.as_json(),
            head_counts="reduced for a CPU, in the real ratios" if device == "cpu" else "real",
            parameters=sum(
                math.prod(tensor.shape) for tensor in locate_tensors(weight_files(folder)).values()
            ),
        )
