"""How the names in an adapter's file map to the modules of a model."""

import re
from collections import Counter
from collections.abc import Collection

from attrs import astuple, evolve, frozen
from torch import Tensor, nn

from harness.adapters.settings import Settings
from harness.models.families import vision_tower_of
from harness.models.heads import PEFT_PREFIX

# Where a multimodal family's text model lies: in the wrapper with a head and without one, under a
# head of its own, and bare. Longest first.
_ROOTS = ("model.language_model.", "language_model.", "model.", "")
_PARTS = ("layers.", "embed_tokens.", "norm.")
_TEXT_MODEL = "language_model."


@frozen
class Naming:
    """One prefix stands for another. The default maps every name to itself."""

    in_file: str = ""
    in_model: str = ""

    def modules(self, model: nn.Module) -> dict[str, nn.Module]:
        """The model's modules, by the names that the adapter's trainer knew them by."""
        named = model.named_modules(remove_duplicate=False)
        return {known: module for name, module in named if (known := self._known_as(name))}

    def _known_as(self, name: str) -> str | None:
        if name.startswith(self.in_model):
            return self.in_file + name.removeprefix(self.in_model)
        # A head lies beside the text model in both layouts; a vision tower is in one only.
        is_head = name.partition(".")[0] in ("lm_head", "score")
        return name if is_head and self.in_file else None


def find_backbone(model: nn.Module) -> tuple[str, nn.Module]:
    """The text model without its head, and the prefix of its names."""
    inner = getattr(model, "base_model", model)
    inner = getattr(inner, "language_model", inner)
    return next((f"{n}." if n else "", m) for n, m in model.named_modules() if m is inner)


def choose_naming(model: nn.Module, keys: Collection[str], root: str | None = None) -> Naming:
    """`root` is where the adapter's own note says that the text model lay."""
    if root is not None:
        in_model, _ = find_backbone(model)
        return Naming() if in_model == root else Naming(root, in_model)
    text_models = [
        (f"{name}." if name else "", tower)
        for name, module in model.named_modules()
        if hasattr(module, "embed_tokens") and (tower := vision_tower_of(module))
    ]
    if len(text_models) != 1:
        return Naming()
    ((in_model, tower),) = text_models

    def has_keys(prefix: str) -> bool:
        return any(key.startswith(PEFT_PREFIX + prefix) for key in keys)

    roots = {root for root in _ROOTS for part in _PARTS if has_keys(root + part)} or {
        f"{outer}language_model." for outer in ("model.", "") if has_keys(f"{outer}{tower.name}.")
    }
    return Naming(roots.pop(), in_model) if len(roots) == 1 and roots != {in_model} else Naming()


def text_part(
    model: nn.Module, naming: Naming, settings: Settings, tensors: dict[str, Tensor]
) -> tuple[Settings, dict[str, Tensor], dict[str, int]]:
    """All of the adapter, unless it was trained in a wrapper and goes on the text model.

    Also gives how many tensors belong to a tower that the model was loaded without.
    """
    was_wrapped, is_wrapped = (root.endswith(_TEXT_MODEL) for root in astuple(naming))
    tower = vision_tower_of(model.get_submodule(naming.in_model.removesuffix(".")))
    if is_wrapped or not (was_wrapped and tower):
        return settings, tensors, {}
    prefix = f"{PEFT_PREFIX}{naming.in_file.removesuffix(_TEXT_MODEL)}{tower.name}."
    kept = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
    lists = {"target_modules": settings.target_modules, "modules_to_save": settings.modules_to_save}
    for field, entries in lists.items():
        if isinstance(entries, list):
            own = [entry for entry in entries if not tower.targets.fullmatch(entry)]
            settings = evolve(settings, **{field: own})  # type: ignore[arg-type]
    return settings, kept, dict(Counter(tower.name for key in tensors if key not in kept))


def tower_modules(model: nn.Module) -> frozenset[str]:
    """The names of the modules that lie beside the text model in a wrapper."""
    _, text = find_backbone(model)
    beside = set(getattr(model, "base_model", model).modules()) - set(text.modules())
    head = getattr(model, "lm_head", None)
    return frozenset(n for n, module in model.named_modules() if module in beside - {head})


def likely_cause(key: str, modules: Collection[str]) -> tuple[str, str]:
    """For a key that fits nothing: the module that it resembles, and why it might not fit."""
    path = key.partition(".lora_")[0].removeprefix(PEFT_PREFIX)
    nearest = max(modules, key=lambda name: _shared_ending(name, path), default="")
    shared = _shared_ending(nearest, path)
    expert = re.match(r"(.*\.experts)\.\d+\.", path)
    if expert and expert[1] in modules and f"{expert[1]}.0" not in modules:
        nearest, shared = expert[1], 1
        cause = (
            "It has factors for each expert, as transformers 4 held them, and this base has them "
            "in stacks. Load it with PEFT, which converts it, and save it again."
        )
    elif "_orig_mod." in key:
        cause = "It was saved from a torch.compile wrapper. Save the unwrapped model instead."
    elif key.startswith("module.") or ".module." in key or "_wrapped_module." in key:
        cause = "It was saved from a DDP, FSDP or checkpointing wrapper. Save the unwrapped model."
    elif key.count(PEFT_PREFIX) > 1:
        cause = "get_peft_model was applied twice. Apply it once, to the base."
    elif not key.startswith(PEFT_PREFIX):
        cause = f"The prefix is wrong: PEFT's keys begin with {PEFT_PREFIX}"
    elif shared and shared >= min(nearest.count("."), path.count(".")):
        cause = (
            "The prefix is wrong, or the base has other layers: load the base with the class "
            "that was trained (AutoModel, AutoModelForCausalLM, ...)."
        )
    else:
        cause = "It was probably trained on another architecture, or on a deeper base."
    return (nearest if shared else "nothing like it"), cause


def _shared_ending(first: str, second: str) -> int:
    pairs = list(zip(reversed(first.split(".")), reversed(second.split(".")), strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
