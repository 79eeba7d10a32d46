"""Make the tiny Qwen3.5, and store it in BF16."""

from attrs import asdict, frozen

from harness.config import Model, Runtime
from harness.identity.packages import MODEL_PACKAGES
from harness.models.determinism import set_determinism
from harness.models.tiny import PRESETS, build_tiny, save_tiny
from harness.receipts.recording import stage


@frozen
class Config:
    runtime: Runtime
    model: Model


def main() -> None:
    with stage(Config, packages=MODEL_PACKAGES) as run:
        runtime, settings = run.config.runtime, run.config.model
        set_determinism(runtime, settings.seed)
        real = PRESETS[settings.preset]
        shapes = real.for_device(runtime.device)
        model = build_tiny(shapes, settings.seed)
        save_tiny(model, shapes, run.output("artifacts/build"))
        run.report(
            shapes=asdict(shapes),
            head_counts="real" if shapes == real else "reduced for a CPU, in the real ratios",
            parameters=sum(parameter.numel() for parameter in model.parameters()),
        )
