"""Make the model that the gates run on: the tiny base, or a small proxy of a pretrained one."""

import math

from attrs import frozen

from harness.config import Model, Runtime
from harness.identity.packages import MODEL_PACKAGES
from harness.identity.weights import locate_tensors, weight_files
from harness.kernels.packages import hide_fla
from harness.models.determinism import arithmetic_of, set_determinism
from harness.models.families import PRESETS, family_of, require_portable
from harness.models.loading import read_text_config
from harness.receipts.external_inputs import BASE, base_folder
from harness.receipts.frozen import TINY_MODEL
from harness.recording.stage import Run, stage


@frozen
class Config:
    runtime: Runtime
    model: Model


def main() -> None:
    with stage(
        Config, packages=MODEL_PACKAGES, outside=lambda config: base_folder(config.model)
    ) as run:
        runtime = run.config.runtime
        set_determinism(runtime, run.config.model.seed)
        hide_fla()
        with arithmetic_of(runtime) as arithmetic:
            # A portable run has one tiny base, wherever it runs.
            _build(run, "cpu" if runtime.portable else runtime.device)
        run.report(**arithmetic)


def _build(run: Run[Config], device: str) -> None:
    model, base, folder = run.config.model, run.outside.get(BASE), run.output(TINY_MODEL)
    family = family_of(base or PRESETS[model.preset], generic=model.is_generic)
    options = {"remote_code": model.remote_code}
    if run.config.runtime.portable:
        require_portable(family, **options)
    if base:
        config = read_text_config(base, generic=model.is_generic, **options)
        shapes = family.write_proxy(base, config, folder, device, model.seed, **options)
    else:
        shapes = family.write_preset(PRESETS[model.preset], folder, device, model.seed)
    run.report(
        family=family.name,
        shapes=shapes.as_json(),
        head_counts="reduced for a CPU, in the real ratios" if device == "cpu" else "real",
        parameters=sum(
            math.prod(tensor.shape) for tensor in locate_tensors(weight_files(folder)).values()
        ),
    )
