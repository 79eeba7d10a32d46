"""A base in NF4 is another base than the one in BF16 that it came from."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, get_args

import torch
from torch import nn

from harness.adapters.refusal import Reasons
from harness.config import BaseFormat
from harness.errors import UsageError
from harness.identity.adapter import Note
from harness.identity.weights import TensorEntry
from harness.kernels.lazy import lazy
from harness.kernels.nf4 import from_quant_state, has_nf4, quantize
from harness.models.placement import describe_weights, quantizable, replace_weights
from harness.models.quantization import AS_IN_TRANSFORMERS

Device = torch.device | str | None


def format_of(model: nn.Module) -> BaseFormat:
    return "nf4" if has_nf4(model) else "bf16"


def skip_modules_of(note: Note) -> Sequence[str]:
    return AS_IN_TRANSFORMERS if note.skip_modules is None else note.skip_modules


@contextmanager
def held_as(
    model: nn.Module, wanted: BaseFormat | None, note: Note, device: Device
) -> Iterator[None]:
    """bitsandbytes' NF4 layers become plain ones with the same weights. An error undoes it all.

    Its own layers would round a product before the delta is added, and on some CPUs they repack
    their weights as they run.
    """
    if wanted not in (None, *get_args(BaseFormat)):
        raise UsageError(f"base_format must be nf4 or bf16, not {wanted!r}")
    before = [(module, type(module), dict(module._parameters)) for module in model.modules()]
    try:
        for name, layer in _nf4_layers(model):
            packed = layer.weight.data.view(torch.uint8)
            weight = from_quant_state(name, packed, layer.weight.quant_state)
            layer.__class__, layer.weight = nn.Linear, nn.Parameter(weight, requires_grad=False)
        if wanted == "nf4" and format_of(model) == "bf16":
            weights = quantizable(model, skip_modules_of(note)).values()
            replace_weights(model, {id(w): lazy(quantize(w, device), w.shape) for w in weights})
        yield
    except BaseException:
        for module, kind, parameters in before:
            module.__class__ = kind
            module._parameters.update(parameters)
        raise


def check_format(model: nn.Module, wanted: BaseFormat | None, note: Note, reasons: Reasons) -> None:
    held = format_of(model)
    if wanted and wanted != held:
        reasons.add(f"{wanted.upper()} was asked for, and this base is in {held.upper()}")
    elif (note.base_format, held, wanted) == ("nf4", "bf16", None):
        reasons.add(
            "the adapter was trained on its base in NF4, and this one is in BF16",
            cause='Pass base_format="nf4" to quantise it likewise, or "bf16" for another score.',
        )
    elif (note.base_format, held) == ("bf16", "nf4"):
        reasons.add("the adapter was trained on its base in BF16, and this one is in NF4")
    reasons.raise_if_any()


def as_trained(
    model: nn.Module, entries: Mapping[str, TensorEntry], note: Note, device: Device
) -> dict[str, TensorEntry]:
    """A BF16 base is an NF4 adapter's own if it quantises to the tensors that trained it."""
    found = dict(entries)
    if (note.base_format, format_of(model)) == ("nf4", "bf16"):
        for name, weight in quantizable(model, skip_modules_of(note)).items():
            found |= describe_weights({name: lazy(quantize(weight, device), weight.shape)})
    return found


def _nf4_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    library = sys.modules.get("bitsandbytes")
    for name, module in model.named_modules() if library else ():
        state = getattr(getattr(module, "weight", None), "quant_state", None)
        is_nf4 = getattr(state, "quant_type", None) == "nf4"
        is_repacked = getattr(state, "packing_format_for_cpu", False)
        if library and isinstance(module, library.nn.Linear4bit) and is_nf4 and not is_repacked:
            yield name, module
