"""Is this the base that the adapter was trained on, and does every head have trained weights?"""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from harness.adapters.naming import Naming, find_backbone
from harness.adapters.refusal import Reasons
from harness.adapters.selection import HEAD_NAMES, output_embeddings
from harness.adapters.settings import Settings
from harness.identity.adapter import Note
from harness.identity.artifacts import identify_cached
from harness.identity.canonical import digest_value
from harness.identity.weights import StoredTensor, TensorEntry, locate_tensors, safetensors_in
from harness.models.loading import identify_parts
from harness.models.precision import own_tensors
from harness.models.quantization import quant_states

_HUB_CACHE = re.compile(r"models--([^/]+)/snapshots/([0-9a-f]{40})")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_OTHER_BASE = "the adapter was trained on another base"


def check_base(
    model: nn.Module,
    entries: Mapping[str, TensorEntry],
    naming: Naming,
    note: Note,
    settings: Settings,
    base_name: str | None,
    reasons: Reasons,
) -> str:
    """Says how the base was recognised: by `digest`, `name`, `assertion`, or `nothing`."""
    if "backbone" in note.base:
        found = identify_parts(model, find_backbone(model)[1], dict(entries))
        for part in sorted(found.keys() & note.base.keys()):
            if found[part] != note.base[part]:
                reasons.add(_OTHER_BASE, f"its base's {part:8}  {note.base[part]}")
                reasons.add(_OTHER_BASE, f"this {part:8}        {found[part]}")
        return "digest"
    if expected := note.base.get("weights"):
        root = naming.in_model
        inner = {k.removeprefix(root): v for k, v in entries.items() if k.startswith(root)}
        if expected not in (digest_value(entries), digest_value(inner)):
            reasons.add(_OTHER_BASE, f"its base's weights   {expected}")
            reasons.add(_OTHER_BASE, f"these weights        {digest_value(entries)}")
        return "digest"
    named, loaded = settings.base_model_name_or_path, _loaded_from(model)
    if not named or not (loaded or base_name):
        return "nothing"
    folders = [Path(name) for name in (named, loaded) if name and safetensors_in(Path(name))]
    # No digest of the files can tell whether one is the other in NF4, so the user must say.
    may_be_its_source = len(folders) == 2 and sum(map(_has_quantized_weights, folders)) == 1
    if may_be_its_source and base_name:
        folders = []
    if len(folders) == 2 and not folders[0].samefile(folders[1]):
        if len({identify_cached(folder)["weights"] for folder in folders}) > 1:
            cause = f"If one was quantised from the other, say so: --base-name {named}."
            differ = f"the weights in {named} are not those in {loaded}"
            reasons.add(_OTHER_BASE, differ, cause * may_be_its_source)
        return "digest"
    if len(folders) < 2 and not _same_name(named, base_name or loaded):
        reasons.add(
            _OTHER_BASE,
            f"it names {named}, and this is {base_name or loaded}",
            f"If they are the same, say so: --base-name {named}, or base_name= in Python.",
        )
    cached = _HUB_CACHE.search(loaded)
    commit = cached[2] if cached else getattr(getattr(model, "config", None), "_commit_hash", None)
    if commit and _COMMIT.fullmatch(settings.revision or "") and commit != settings.revision:
        reasons.add(_OTHER_BASE, f"it names revision {settings.revision}, and this is {commit}")
    return "assertion" if base_name else "name"


def _has_quantized_weights(folder: Path) -> bool:
    return any(quant_states(locate_tensors([file])) for file in safetensors_in(folder))


def _loaded_from(model: nn.Module) -> str:
    return str(getattr(model, "name_or_path", None) or "")


def _same_name(first: str, second: str) -> bool:
    """Two hub names agree in full; a folder can only agree in its last part."""
    names = [_hub_name(name) for name in (first, second)]
    if all("/" in name for name in names):
        return names[0].casefold() == names[1].casefold()
    return _last_part(names[0] or first) == _last_part(names[1] or second)


def _last_part(name: str) -> str:
    return PureWindowsPath(name).name.casefold()  # it splits on either kind of slash


def _hub_name(name: str) -> str:
    if cached := _HUB_CACHE.search(name):
        return cached[1].replace("--", "/")
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists() else ""


def check_heads_trained(model: Any, replaced: Collection[nn.Module], reasons: Reasons) -> None:
    """transformers fills a head that the checkpoint lacks with noise, and only warns."""
    if not hasattr(model, "base_model_prefix"):
        return
    stored = _checkpoint_tensors(model)
    for name, module in _task_modules(model):
        if module in replaced:
            continue
        if not stored:
            # With no checkpoint to consult, a language model's head is taken as part of the base.
            is_head = name.partition(".")[0] in HEAD_NAMES
            is_random = is_head and module is not output_embeddings(model)
        else:
            stem = name.removeprefix(f"{model.base_model_prefix}.")
            endings = (f".{stem}.weight", f".{stem}.gamma")
            weight = own_tensors(module)["weight"]
            alike = {key: held for key, held in stored.items() if held.shape == list(weight.shape)}
            # transformers renames some heads as it loads them, as GPT-NeoX's `embed_out`.
            is_random = not any(f".{key}".endswith(endings) for key in alike) and not any(
                _holds(held.path, key, weight) for key, held in alike.items()
            )
        if is_random:
            reasons.add(
                "a head would be left randomly initialised",
                name,
                "Neither the base's checkpoint nor the adapter has its weights, so PEFT would draw "
                "new ones at each load. Train with it in modules_to_save. A task_type saves the "
                "last layers too, but no pooler.",
            )


def _task_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """What lies on top of the backbone, and has a weight that is not tied to one inside it."""
    inside, pooler = set(model.base_model.modules()), getattr(model.base_model, "pooler", None)
    if pooler is not None and model.base_model is not model:
        inside -= set(pooler.modules())  # BERT's lies in the backbone, and is part of the head
    tied = {id(tensor) for module in inside for tensor in own_tensors(module).values()}
    for name, module in model.named_modules():
        weight = own_tensors(module).get("weight")
        if module not in inside and weight is not None and id(weight) not in tied:
            yield name, module


def _checkpoint_tensors(model: Any) -> dict[str, StoredTensor]:
    """Empty if the checkpoint that it was loaded from cannot be found."""
    from huggingface_hub import try_to_load_from_cache

    name = _loaded_from(model)
    if not (name and (folder := Path(name)).is_dir()):
        commit = getattr(model.config, "_commit_hash", None)
        cached = try_to_load_from_cache(name, "config.json", revision=commit) if commit else None
        if not isinstance(cached, str):
            return {}
        folder = Path(cached).parent
    # File by file, for a second copy of the weights may repeat the names.
    return {k: t for file in safetensors_in(folder) for k, t in locate_tensors([file]).items()}


def _holds(path: Path, key: str, weight: Tensor) -> bool:
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).to(weight).equal(weight)
