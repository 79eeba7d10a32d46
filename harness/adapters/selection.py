"""Which modules a config gives a delta, and which tensors it trains whole, by PEFT's rules."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from attrs import evolve, frozen
from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as _DEFAULTS
from torch import nn

from harness.adapters.kinds import kind_of
from harness.adapters.refusal import Reasons
from harness.adapters.settings import Settings
from harness.models.heads import PEFT_PREFIX
from harness.models.precision import own_tensors

HEAD_NAMES = ("classifier", "score", "qa_outputs", "lm_head")


@frozen
class Selection:
    targets: list[str]
    saved: list[str]
    """The modules of `modules_to_save`."""
    whole: dict[str, list[str]]
    """Names of trained tensors, by module."""
    embeddings: list[nn.Module]
    parameters: dict[str, list[str]]
    """Those of `target_parameters` by module, in the order in which PEFT wraps them."""

    def spellings(self, module: str, attribute: str) -> list[str]:
        """PEFT's versions, and its `bias` settings, write one tensor under several keys."""
        paths = [module, *([f"{module}.base_layer"] if module in self.targets else [])]
        for inner in ("modules_to_save", "modules_to_save.default"):
            paths += self._inside_wrapper(module, inner)
        return [f"{PEFT_PREFIX}{path}.{attribute}" for path in paths]

    def originals(self, module: str, attribute: str) -> list[str]:
        """Where PEFT may save the untrained original of a module that it trains whole."""
        paths = self._inside_wrapper(module, "original_module")
        return [f"{PEFT_PREFIX}{path}.{attribute}" for path in paths]

    def _inside_wrapper(self, module: str, inner: str) -> list[str]:
        roots = [root for root in self.saved if is_under(module, root)]
        return [f"{root}.{inner}{module.removeprefix(root)}" for root in roots]


def is_under(name: str, root: str) -> bool:
    return name == root or name.startswith(f"{root}.")


def output_embeddings(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def embedding_layers(model: Any) -> list[nn.Module]:
    """The embedding and the head, of which PEFT may save copies."""
    layers = [output_embeddings(model)]
    with contextlib.suppress(AttributeError, NotImplementedError):
        layers.append(model.get_input_embeddings())
    return [layer for layer in layers if layer is not None]


def select(
    model: nn.Module,
    modules: Mapping[str, nn.Module],
    settings: Settings,
    keys: Collection[str],
    reasons: Reasons,
) -> Selection:
    settings = evolve(settings, target_modules=_written_out(model, modules, settings))
    saved = _saved_modules(modules, settings, keys, reasons)
    targets = [
        name
        for name in modules
        if settings.targets(name) and not any(is_under(name, root) for root in saved)
    ]
    for entry in _idle_entries(modules, settings, targets):
        reasons.add(
            "targets match nothing in this base",
            entry,
            "A misspelt target trains nothing, and PEFT does not say so. Or the base is another. "
            "If it was meant for another architecture, take it out of adapter_config.json.",
        )
    if settings.ensure_weight_tying:
        saved, targets = (_with_tied_head(model, modules, names) for names in (saved, targets))
    whole = {}
    for name, module in modules.items():
        if any(is_under(name, root) for root in saved):
            trained = list(own_tensors(module))
        else:
            trained = _trained_biases(name, module, settings.bias, name in targets, keys)
        if trained:
            whole[name] = trained
    parameters = _target_parameters(modules, settings, saved, reasons)
    _require_distinct(modules, {*targets, *whole, *parameters}, reasons)
    return Selection(targets, saved, whole, embedding_layers(model), parameters)


def _target_parameters(
    modules: Mapping[str, nn.Module], settings: Settings, saved: list[str], reasons: Reasons
) -> dict[str, list[str]]:
    """PEFT goes by their endings alone: no setting on layers or exclusions applies to them."""
    found: dict[str, list[str]] = {}
    used = set()
    for name, module in modules.items():
        for key, _ in module.named_parameters(recurse=False):
            path = f".{name}.{key}"
            if entries := [e for e in settings.target_parameters if path.endswith(f".{e}")]:
                found.setdefault(name, []).append(key)
                used.update(entries)
    for entry in sorted(set(settings.target_parameters) - used):
        reasons.add("target_parameters match nothing in this base", entry)
    for name in found:
        if any(is_under(name, root) for root in saved):
            reasons.add("modules of target_parameters are in modules_to_save too", name)
    return found


def _written_out(
    model: Any, modules: Mapping[str, nn.Module], settings: Settings
) -> str | list[str]:
    """PEFT resolves these shorthands before it saves; a config written by hand may hold them."""
    if settings.target_modules is None and settings.target_parameters:
        return []
    if settings.target_modules is None:
        return _DEFAULTS.get(getattr(getattr(model, "config", None), "model_type", None), [])
    if str(settings.target_modules).lower() != "all-linear":
        return settings.target_modules
    linear = (name for name, m in modules.items() if kind_of(m) not in (None, "embedding"))
    return [name for name in linear if modules[name] is not output_embeddings(model)]


def _saved_modules(
    modules: Collection[str], settings: Settings, keys: Collection[str], reasons: Reasons
) -> list[str]:
    def is_saved(name: str, entry: str) -> bool:
        if f".{name}".endswith(f".{entry}"):
            return True
        # An older PEFT matched any ending, so `classifier` saved `pre_classifier` too.
        stem = f"{PEFT_PREFIX}{name}."
        return name.endswith(entry) and any(
            key.startswith(stem) and ".lora_" not in key for key in keys
        )

    entries = dict.fromkeys([*settings.modules_to_save, *settings.task_heads])
    found = {entry: [name for name in modules if is_saved(name, entry)] for entry in entries}
    for entry, names in found.items():
        if not names and entry not in settings.task_heads:
            reasons.add("modules_to_save match nothing in this base", entry)
    return sorted({name for names in found.values() for name in names})


def _with_tied_head(model: Any, modules: Mapping[str, Any], names: list[str]) -> list[str]:
    """PEFT then saves the head's tensors too, though its config lists the embedding alone."""
    head: Any = output_embeddings(model)
    weights = (getattr(modules[name], "weight", None) for name in names)
    if head is None or not any(weight is head.weight for weight in weights):
        return names
    return names + [
        name for name, module in modules.items() if module is head and name not in names
    ]


def _idle_entries(
    modules: Collection[str], settings: Settings, targets: list[str]
) -> Iterator[str]:
    entries, layers = settings.target_modules, settings.layers_to_transform
    listed = entries if isinstance(entries, list) else []
    idle = [e for e in listed if not any(f".{name}".endswith(f".{e}") for name in modules)]
    yield from idle
    if not targets and not idle and (entries or not settings.target_parameters):
        yield f"target_modules: {entries or None}"
    for layer in layers if targets and isinstance(layers, list) else ():
        if not any(map(evolve(settings, layers_to_transform=layer).targets, targets)):
            yield f"layers_to_transform: {layer}"


def _trained_biases(
    name: str, module: nn.Module, bias: str, is_target: bool, keys: Collection[str]
) -> list[str]:
    own = own_tensors(module)
    if bias == "all":
        # An older PEFT took the likes of Qwen3.5's `dt_bias` too.
        stored = [key for key in own if f"{PEFT_PREFIX}{name}.{key}" in keys or key == "bias"]
        return [key for key in stored if key.endswith("bias") and key in module._parameters]
    return ["bias"] if bias == "lora_only" and is_target and "bias" in own else []


def _require_distinct(modules: Mapping[str, nn.Module], chosen: set[str], reasons: Reasons) -> None:
    first_name: dict[nn.Module, str] = {}
    for name, module in modules.items():
        other = first_name.setdefault(module, name)
        if other != name and chosen & {name, other}:
            reasons.add("adapted modules are shared under two names", f"{other} is {name}")
