"""The families of models, and the one place that tells which of them a model is."""

from pathlib import Path

from torch import nn

from harness.identity.base import read_config
from harness.models.families.decoder import Decoder
from harness.models.families.interface import ModelFamily
from harness.models.families.qwen3_5 import Qwen35, Qwen35Moe

FAMILIES: tuple[ModelFamily, ...] = (
    Qwen35(),
    Qwen35Moe(),
    Decoder(),  # last, for it accepts every config
)
PRESETS = {name: shapes for family in FAMILIES for name, shapes in family.presets.items()}


def family_of(model: Path | nn.Module) -> ModelFamily:
    """Of a checkpoint's folder, or of a loaded model."""
    if isinstance(model, Path):
        config = read_config(model)
    else:
        config = getattr(getattr(model, "config", None), "to_dict", dict)()
    return next(family for family in FAMILIES if family.accepts(config))


def family_of_preset(name: str) -> ModelFamily:
    return next(family for family in FAMILIES if name in family.presets)
