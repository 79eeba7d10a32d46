"""A multimodal base's vision tower, which a text never passes through."""

import re
from collections import Counter
from collections.abc import Mapping

from attrs import evolve, frozen
from torch import Tensor, nn

from harness.adapters.naming import PEFT_PREFIX, Naming, find_backbone
from harness.adapters.settings import Settings

_TEXT_MODEL, _QWEN_TOWER = "language_model.", "visual"
# The endings that PEFT shortens the names in Qwen3.5's tower to. Its text model has none of them.
_IN_QWEN_TOWER = re.compile(
    r"(.*\.)?(visual(\..*)?|merger(\..*)?|qkv|proj|linear_fc[12]|norm[12]|(pos|patch)_embed)"
)


@frozen
class TextPart:
    settings: Settings
    tensors: dict[str, Tensor]
    left_out: dict[str, int]
    """How many tensors belong to a tower that the model was loaded without."""


def text_part(naming: Naming, settings: Settings, tensors: Mapping[str, Tensor]) -> TextPart:
    """All of the adapter, unless it was trained in Qwen3.5's wrapper and goes on the text model."""
    if not naming.in_file.endswith(_TEXT_MODEL) or naming.in_model.endswith(_TEXT_MODEL):
        return TextPart(settings, dict(tensors), {})
    tower = f"{PEFT_PREFIX}{naming.in_file.removesuffix(_TEXT_MODEL)}{_QWEN_TOWER}."
    kept = {key: tensor for key, tensor in tensors.items() if not key.startswith(tower)}
    lists = {"target_modules": settings.target_modules, "modules_to_save": settings.modules_to_save}
    for field, entries in lists.items():
        if isinstance(entries, list):
            own = [entry for entry in entries if not _IN_QWEN_TOWER.fullmatch(entry)]
            settings = evolve(settings, **{field: own})  # type: ignore[arg-type]
    return TextPart(
        settings, kept, dict(Counter(_QWEN_TOWER for key in tensors if key not in kept))
    )


def tower_modules(model: nn.Module) -> frozenset[str]:
    """The names of the modules that lie beside the text model in a wrapper."""
    _, text = find_backbone(model)
    beside = set(getattr(model, "base_model", model).modules()) - set(text.modules())
    head = getattr(model, "lm_head", None)
    return frozenset(n for n, module in model.named_modules() if module in beside - {head})
