"""Load a base as an adapter needs it, and refuse a base or a format that is not the adapter's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.adapters.folder import AdapterFolder
from harness.adapters.naming import choose_naming
from harness.adapters.quantized import skip_modules_of
from harness.adapters.selection import HEAD_NAMES, embedding_layers
from harness.config import BaseFormat
from harness.errors import AdapterRefused, UsageError
from harness.identity.adapter import Note
from harness.kernels.lazy import source_of
from harness.models.fsdp import Shards
from harness.models.heads import PEFT_PREFIX
from harness.models.loading import NotBF16, load_config, load_pretrained
from harness.models.placement import Placement, place_weights, replace_weights
from harness.models.precision import widen_where_needed
from harness.models.quantization import is_stored_in_nf4
from harness.project.params import flatten
from harness.receipts.findings import differences
from harness.tasks.interface import Format

# Where PEFT saves a layer: beside its trained copy, under a delta, or as it is.
_SPELLINGS = ("original_module.", "base_layer.", "")
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@contextmanager
def refusing_wide_bases() -> Iterator[None]:
    """Outside the pipeline, the remedy is a flag and not a param."""
    try:
        yield
    except NotBF16 as error:
        raise AdapterRefused(
            f"adapter refused: the base's matrices are stored as {error.stored_as}, not BF16.\n"
            "  To score the base rounded to BF16, and have the receipt say so, pass --round-base."
        ) from None


def is_scored_in_nf4(folder: Path, note: Note, wanted: BaseFormat | None) -> bool:
    """Unless another is wanted, the base is held as it is stored, or as it was in training."""
    if is_stored_in_nf4(folder) and wanted == "bf16":
        raise UsageError("the base is stored in NF4, so it has no BF16 weights to score on")
    return is_stored_in_nf4(folder) or (wanted or note.base_format) == "nf4"


def choose_placement(
    folder: Path, note: Note, wanted: BaseFormat | None, device: str, shards: Shards | None = None
) -> Placement | None:
    """None for a base that is loaded whole, as it is stored in BF16."""
    if not is_scored_in_nf4(folder, note, wanted):
        return Placement(device, shards=shards) if shards else None
    return Placement(device, None if is_stored_in_nf4(folder) else skip_modules_of(note), shards)


def load_for_scoring(
    folder: Path,
    auto_class: str,
    *,
    round_base: bool,
    placement: Placement | None = None,
    **changes: Any,
) -> Any:
    """`changes` are to its config."""
    options: dict[str, Any] = {"lazily": placement is not None}
    if changes:
        options["config"] = config = load_config(folder, remote_code=False)
        # A wrapper's head may read either its own config or its text model's.
        for part in (config, config.get_text_config()):
            for name, value in changes.items():
                setattr(part, name, value)
    model, _ = load_pretrained(folder, auto_class, head=False, round_to_bf16=round_base, **options)
    if placement:
        place_weights(model, placement)
    if not round_base:
        widen_where_needed(model, keep=HEAD_NAMES)
    return model


@torch.no_grad()
def fit_vocabulary(model: Any, adapter: AdapterFolder) -> dict[str, Any]:
    """Give a base the vocabulary that an adapter was trained with, once tokens had been added.

    The rows that the base lacks come from the adapter's copies of the embedding and the head.
    `install_adapter` holds their other rows to the base. Gives what to add to its details.
    """
    naming = choose_naming(model, adapter.tensors, adapter.note.root)
    layers = embedding_layers(model)
    names = [name for name, module in naming.modules(model).items() if module in layers]
    copies = {name: _copy_of(adapter, name, "weight") for name in names}
    stored, width = model.get_input_embeddings().weight.shape
    shapes = {copy.shape for copy in copies.values() if copy is not None}
    sizes = [shape[0] for shape in shapes if shape[1:] == (width,) and shape[0]]
    if len(shapes) != 1 or sizes in ([], [stored]):
        return {}  # it fits, or `install_adapter` says what is wrong with it
    (size,) = sizes
    if size > stored and (lost := [name for name, copy in copies.items() if copy is None]):
        raise AdapterRefused(
            f"adapter refused: it was trained with {size:,} tokens, the base has {stored:,}, and "
            f"the new rows of {lost[0]} were not saved.\n"
            "  Save it again with save_embedding_layers=True."
        )
    # Beside weights in NF4, the table may lie in the host's memory, where it cannot be written.
    table = model.get_input_embeddings().weight
    replace_weights(model, {id(table): table.clone()} if source_of(table) else {})
    model.resize_token_embeddings(size, mean_resizing=False)
    modules = naming.modules(model)
    for name in names:
        for attribute, own in modules[name].named_parameters(recurse=False):
            copy = _copy_of(adapter, name, attribute)
            if copy is not None and copy.shape == own.shape:
                own[stored:] = copy[stored:]
    return {"vocabulary": {"stored": stored, "trained": size}}


def _copy_of(adapter: AdapterFolder, module: str, attribute: str) -> Tensor | None:
    keys = (f"{PEFT_PREFIX}{module}.{inner}{attribute}" for inner in _SPELLINGS)
    return next((adapter.tensors[key] for key in keys if key in adapter.tensors), None)


def require_same_base(base: dict[str, str], note: Note) -> None:
    if other := [part for part, digest in base.items() if note.base.get(part, digest) != digest]:
        lines = (f"\n    {p}: trained on {note.base[p][:12]}, given {base[p][:12]}" for p in other)
        raise AdapterRefused(f"adapter refused: it was trained on another base{''.join(lines)}")


def require_same_format(trained: Mapping[str, Any], form: Format) -> None:
    """An adapter that notes no format was trained to classify whole texts, with no suffix."""
    now = form.describe()
    if not trained:
        trained = now | {"task": "classify", "suffix": ""}
    if changes := list(differences("", "", flatten(trained), flatten(now))):
        lines = (
            f"\n    {change.name}: trained with {change.expected!r:.80}, given {change.found!r:.80}"
            for change in changes
        )
        raise AdapterRefused(f"adapter refused: its rows had another format{''.join(lines)}")


def is_language_model(config: Mapping[str, Any]) -> bool:
    """By an adapter's config."""
    kind = config.get("task_type")
    return kind == "CAUSAL_LM" or (not kind and trained_as(config).endswith(_LANGUAGE_MODELS))


def trained_as(config: Mapping[str, Any]) -> str:
    """The class of the base, which PEFT notes for an adapter that has no `task_type`."""
    return str((config.get("auto_mapping") or {}).get("base_model_class"))


def output_layer_names(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [name for name, module in model.named_modules() if module is head]
