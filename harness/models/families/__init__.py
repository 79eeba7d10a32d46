"""The families of models, and the one place that tells which of them a model is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import evolve

from harness.config import GENERIC
from harness.errors import UsageError
from harness.identity.base import read_config
from harness.models.families.decoder import Decoder, is_causal
from harness.models.families.generic import Generic
from harness.models.families.interface import ModelFamily, VisionTower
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
    config = _as_json(model)
    family = next(family for family in FAMILIES if family.accepts(config))
    return evolve(family, lacking=frozenset(family.lacks(config)))


def require_portable(family: ModelFamily, *, remote_code: bool) -> None:
    if family.name not in (Qwen35.name, Mistral.name, Decoder.name):
        raise UsageError(
            f"runtime.portable covers dense Qwen3.5 and the plain decoders, and this base's family "
            f"is {family.name}"
        )
    if remote_code:
        raise UsageError("runtime.portable cannot see all that a base's own code computes")


def vision_tower_of(model: Any) -> VisionTower | None:
    """It is a fact of the checkpoint, whichever family runs that."""
    config = _as_json(model)
    return next((x.vision_tower for x in FAMILIES if x.vision_tower and x.accepts(config)), None)


def name_family(model: Any) -> str:
    """For a receipt. Scoring takes a causal model that no family does, on transformers' code."""
    family = family_of(model)
    if not is_causal(model.config):
        return "other"
    try:
        family.require_trainable(model.config)
    except UsageError:
        return GENERIC
    return family.name


def _as_json(model: Any) -> Mapping[str, Any]:
    if isinstance(model, Path):
        return read_config(model)
    if isinstance(model, Mapping):
        return model
    return getattr(getattr(model, "config", model), "to_dict", dict)()
