"""Give a base the vocabulary that an adapter was trained with, once tokens had been added."""

from typing import Any

import torch
from torch import Tensor

from harness.adapters.folder import AdapterFolder
from harness.adapters.naming import choose_naming
from harness.adapters.selection import embedding_layers
from harness.errors import AdapterRefused
from harness.models.heads import PEFT_PREFIX

# Where PEFT saves a layer: beside its trained twin, under a delta, or as it is.
_SPELLINGS = ("original_module.", "base_layer.", "")


@torch.no_grad()
def fit_vocabulary(model: Any, adapter: AdapterFolder) -> dict[str, Any]:
    """The rows that the base lacks come from the adapter's copies of the embedding and the head.

    `install_adapter` then holds those copies to the base, in all the other rows. Gives what to add
    to its details.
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
