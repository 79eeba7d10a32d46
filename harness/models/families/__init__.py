"""The families of models, and the one place that tells which of them a model is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import evolve

from harness.identity.base import read_config
from harness.models.families.decoder import Decoder
from harness.models.families.generic import Generic
from harness.models.families.interface import ModelFamily
from harness.models.families.kimi_linear import KimiLinear
from harness.models.families.lfm2 import Lfm2
from harness.models.families.mamba2 import FalconH1, GraniteHybrid, NemotronH
from harness.models.families.olmo_hybrid import OlmoHybrid
from harness.models.families.qwen3_5 import Qwen35
from harness.models.families.qwen3_moe import Qwen3Moe, Qwen3Next, Qwen35Moe
from harness.models.families.qwen4 import Qwen4
from harness.models.families.windowed import Gemma2, Gemma3, Mistral

FAMILIES: tuple[ModelFamily, ...] = (
    Generic(),  # first, for it accepts any model that was marked for it
    Qwen35(),
    Qwen35Moe(),
    Qwen3Next(),
    Qwen3Moe(),
    Qwen4(),
    KimiLinear(),
    GraniteHybrid(),
    NemotronH(),
    FalconH1(),
    Lfm2(),
    OlmoHybrid(),
    Mistral(),
    Gemma2(),
    Gemma3(),
    Decoder(),  # last, for it accepts every config
)
PRESETS = {name: values for family in FAMILIES for name, values in family.presets.items()}


def family_of(model: Any, *, generic: bool = False) -> ModelFamily:
    """Of a checkpoint's folder, a loaded model, or a config. `generic` is the user's choice."""
    if generic:
        return Generic()
    config: Mapping[str, Any]
    if isinstance(model, Path):
        config = read_config(model)
    elif isinstance(model, Mapping):
        config = model
    else:
        config = getattr(getattr(model, "config", model), "to_dict", dict)()
    family = next(family for family in FAMILIES if family.accepts(config))
    return evolve(family, lacking=frozenset(family.lacks(config)))
