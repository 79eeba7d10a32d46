"""Bring a lazily loaded base onto its device a tensor at a time: quantised, sharded, or both."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from attrs import frozen
from torch import Tensor, nn

from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.weights import TensorEntry, describe_tensors
from harness.kernels import experts
from harness.kernels.lazy import dense, lazy, source_of
from harness.kernels.nf4 import BLOCK, NF4, has_nf4, is_nf4, quantize
from harness.models.fsdp import Shards
from harness.models.host_memory import InHostMemory
from harness.models.quantization import ends_in, layer_of

NF4_TYPE = "NF4"


@frozen
class Placement:
    device: str = "cpu"
    skip_modules: Sequence[str] | None = None
    """With these, the backbone's other linear layers are quantised."""
    shards: Shards | None = None


def quantizable(model: Any, skip_modules: Sequence[str]) -> dict[str, Tensor]:
    """By name, the BF16 matrices of whole blocks in the backbone's linear layers and experts."""
    backbone = set(getattr(model, "base_model", model).modules())
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    return {
        f"{name}.{key}": weight
        for name, module in model.named_modules()
        if module in backbone and not ends_in(name, skip_modules)
        for key, weight in _linear_weights(module).items()
        if weight.dtype == torch.bfloat16 and weight.shape[-2:].numel() % BLOCK == 0
        if id(weight) not in embeddings and not is_nf4(weight)
    }


def unquantized(backbone: nn.Module, endings: Iterable[str]) -> list[str]:
    """Those of the endings that name a linear layer, or experts, that are not in NF4."""
    layers = backbone.named_modules()
    names = [name for name, m in layers if not all(map(is_nf4, _linear_weights(m).values()))]
    return sorted(ending for ending in endings if any(ends_in(name, [ending]) for name in names))


def replace_weights(model: nn.Module, new: Mapping[int, Tensor]) -> None:
    """`new` is by the id of the parameter that each replaces. Tied weights stay tied."""
    made = {key: nn.Parameter(tensor, requires_grad=False) for key, tensor in new.items()}
    for module in model.modules():
        own = module._parameters
        own.update({name: made[id(old)] for name, old in own.items() if id(old) in made})


@torch.no_grad()
def place_weights(model: Any, placement: Placement) -> None:
    skip, shards = placement.skip_modules, placement.shards
    narrowed = set() if skip is None else set(map(id, quantizable(model, skip).values()))
    if skip is not None and not narrowed and not has_nf4(model):
        raise UsageError(
            f"the base, a {model.config.model_type}, has no nn.Linear in BF16 to quantise"
        )
    matrices = {id(weight) for module in model.modules() for weight in _matrices(module)}
    new = {
        id(table): lazy(InHostMemory(table), table.shape) for table in _kept_off(model, placement)
    }
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        if id(weight) not in new:
            layers[layer_of(name)].append(weight)
    for weights in layers.values():
        large = [weight for weight in weights if id(weight) in matrices]
        parts = [_parts(weight, id(weight) in narrowed, placement) for weight in large]
        rows = [part for own in parts for part in own]
        held = iter(shards.add_layer(rows) if shards and rows else (own for own, _ in rows))
        for weight, own in zip(large, parts, strict=True):
            whole = lazy(NF4(next(held), next(held)), weight.shape) if len(own) > 1 else next(held)
            new[id(weight)] = whole.view(weight.shape)
        new |= {id(w): dense(w) for w in weights if id(w) not in matrices and source_of(w)}
    replace_weights(model, new)
    model.to(placement.device)


def _kept_off(model: Any, placement: Placement) -> list[Tensor]:
    """Beside weights in NF4, the embedding would take a quarter of the GPU's share of the base."""
    is_small_card = placement.skip_modules is not None or has_nf4(model)
    if not is_small_card or placement.shards or torch.device(placement.device).type != "cuda":
        return []
    table = model.get_input_embeddings().weight
    uses = sum(weight is table for _, weight in model.named_parameters(remove_duplicate=False))
    return [table] if uses == 1 else []  # an output layer reads all of it, at every step


def _parts(weight: Tensor, narrow: bool, placement: Placement) -> list[tuple[Tensor, int]]:
    """This rank's rows of each tensor that holds the weight, with the count of all their rows."""

    def own(tensor: Tensor) -> Tensor:
        return tensor[placement.shards.own_rows(len(tensor))] if placement.shards else tensor

    stored = source_of(weight)
    if isinstance(stored, NF4) and weight.is_contiguous() and weight.numel() == stored.count:
        parts = (dense(own(part)).to(placement.device) for part in (stored.packed, stored.scales))
        return [(part, len(stored.scales)) for part in parts]
    if narrow:
        made = quantize(own(weight.reshape(-1, BLOCK)), placement.device)
        return [(part, weight.numel() // BLOCK) for part in (made.packed, made.scales)]
    return [(dense(own(weight.reshape(-1))).to(placement.device), weight.numel())]


def describe_weights(tensors: Mapping[str, Tensor]) -> dict[str, TensorEntry]:
    """As `describe_tensors`. NF4 is described as it is held, and a sharded tensor once gathered."""
    entries = describe_tensors({name: t for name, t in tensors.items() if not source_of(t)})
    lazies = (name for name in tensors if name not in entries)
    for _, layer in groupby(list(lazies), layer_of):
        names = list(layer)
        held = describe_tensors({k: t for name in names for k, t in _held(name, tensors[name])})
        for name in names:
            entries[name] = held[name]
            if is_nf4(tensors[name]):
                parts = {"packed": held[name]["sha256"], "absmax": held[f"{name}.absmax"]["sha256"]}
                shape = list(tensors[name].shape)
                entries[name] = {"dtype": NF4_TYPE, "shape": shape, "sha256": digest_value(parts)}
    return entries


def _held(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    source = source_of(tensor)
    if isinstance(source, NF4):
        scales = dense(source.scales).to("cpu", torch.float32, copy=True)
        packed = dense(source.packed).to("cpu", copy=True)
        # In a block of zeros, bitsandbytes writes one code on a CPU and another on a GPU.
        packed[scales == 0] = 0
        yield from ((name, packed), (f"{name}.absmax", scales))
    else:
        yield name, dense(tensor).to("cpu", copy=True)


def _linear_weights(module: Any) -> dict[str, Tensor]:
    if experts.is_experts(module):
        return {name: getattr(module, name) for name in experts.stack_names(module)}
    return {"weight": module.weight} if isinstance(module, nn.Linear) else {}


def _matrices(module: Any) -> Iterable[Tensor]:
    from transformers.pytorch_utils import Conv1D

    is_other: bool = isinstance(module, nn.Embedding | Conv1D)
    return [module.weight] if is_other else _linear_weights(module).values()
