"""A multimodal base's vision tower, which a text never passes through."""

from collections import Counter
from collections.abc import Mapping

from attrs import evolve, frozen
from torch import Tensor, nn

from harness.adapters.naming import Naming, find_backbone
from harness.adapters.settings import Settings
from harness.models.families import family_of
from harness.models.heads import PEFT_PREFIX

_TEXT_MODEL = "language_model."


@frozen
class TextPart:
    settings: Settings
    tensors: dict[str, Tensor]
    left_out: dict[str, int]
    """How many tensors belong to a tower that the model was loaded without."""


def text_part(
    model: nn.Module, naming: Naming, settings: Settings, tensors: Mapping[str, Tensor]
) -> TextPart:
    """All of the adapter, unless it was trained in a wrapper and goes on the text model."""
    is_unwrapped = naming.in_file.endswith(_TEXT_MODEL) and not naming.in_model.endswith(
        _TEXT_MODEL
    )
    tower = family_of(model.get_submodule(naming.in_model.removesuffix("."))).vision_tower
    if not (is_unwrapped and tower):
        return TextPart(settings, dict(tensors), {})
    prefix = f"{PEFT_PREFIX}{naming.in_file.removesuffix(_TEXT_MODEL)}{tower.name}."
    kept = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
    lists = {"target_modules": settings.target_modules, "modules_to_save": settings.modules_to_save}
    for field, entries in lists.items():
        if isinstance(entries, list):
            own = [entry for entry in entries if not tower.targets.fullmatch(entry)]
            settings = evolve(settings, **{field: own})  # type: ignore[arg-type]
    return TextPart(settings, kept, dict(Counter(tower.name for key in tensors if key not in kept)))


def tower_modules(model: nn.Module) -> frozenset[str]:
    """The names of the modules that lie beside the text model in a wrapper."""
    _, text = find_backbone(model)
    beside = set(getattr(model, "base_model", model).modules()) - set(text.modules())
    head = getattr(model, "lm_head", None)
    return frozenset(n for n, module in model.named_modules() if module in beside - {head})
