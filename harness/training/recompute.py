"""Trading time for memory: activations that are computed again for the backward.

`train.memory_gib` recomputes no more than it takes to stay within a budget. That choice follows
what the allocator reports, so it must change no bit and reach no receipt.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from harness.data.batches import collate
from harness.data.rows import Row
from harness.errors import UsageError
from harness.kernels.lazy import held_bytes, source_of
from harness.kernels.recomputing import recomputed, selectively
from harness.models.heads import ModelWithHead
from harness.training.batching import in_order, largest_micro_batches, steps_of
from harness.training.config import Train
from harness.training.lora import trainable
from harness.training.memory import GIB
from harness.training.step import count_present_labels, loss_alone, loss_and_gradient

Recompute = Literal["full", "selective", "none"]
"""How much of a layer runs again: all of it, the parts between its linear layers, or nothing."""
_CALLED_THROUGH = {"full": recomputed, "selective": selectively}
_SMALLER = "lower train.micro_batch, train.micro_batch_tokens or data.max_tokens"
_FILLED = 0.97
"""Of the room for activations. The rest is for the gaps between the allocator's blocks."""
_STEP_COPIES, _EXCHANGE_COPIES = 5, 3
"""Of the trained tensors: AdamW's two moments, the hash chain's copy, the last step's gradient and
this one's sum; and what ranks send each other."""


def layers_of(model: ModelWithHead) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)
    ]
    if not layers:
        raise UsageError(
            "this base marks no layer for recomputing: "
            "leave out train.gradient_checkpointing and train.memory_gib"
        )
    return layers


def recompute_layers(model: ModelWithHead, *, graphs: bool = False) -> None:
    """Gradient checkpointing: keep each layer's input alone, and run it again for the backward.

    A CUDA graph cannot rewind the generator, so with `graphs` there must be no dropout.
    """
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": not graphs}
    for layer in layers_of(model):
        vars(layer)["forward"] = partial(checkpoint, _forward_of(layer), **options)


def set_recomputing(model: ModelWithHead, choice: Recompute | Sequence[Recompute]) -> None:
    """For all layers, or for each. A receipt does not count the kernel calls that this adds."""
    layers = layers_of(model)
    by_layer = [choice] * len(layers) if isinstance(choice, str) else choice
    for layer, how in zip(layers, by_layer, strict=True):
        vars(layer).pop("forward", None)
        if how != "none":
            vars(layer)["forward"] = partial(_CALLED_THROUGH[how], _forward_of(layer))


def _forward_of(layer: nn.Module) -> Callable[..., Any]:
    """Its class's, looked up at each call: binding the kernels may put another in its place."""
    return lambda *args, **kwargs: type(layer).forward(layer, *args, **kwargs)


def fit_budget(
    model: ModelWithHead,
    rows: Sequence[Row],
    config: Train,
    gib: float,
    validation_rows: Sequence[Row] = (),
) -> list[Recompute]:
    """Set each layer's recomputing for the run's largest micro-batches. Kernels must be bound."""
    trained = list(trainable(model).values())
    device, numbers = trained[0].device, range(1, config.steps_in_run(len(rows)) + 1)
    parts = largest_micro_batches(rows, map(steps_of(range(len(rows)), config), numbers), config)
    looked_at = largest_micro_batches(
        validation_rows, in_order(len(validation_rows), config), config
    )
    _require_room(device, gib)
    set_recomputing(model, "full")
    passes: list[Callable[[], object]] = [
        *(partial(loss_and_gradient, model, [part], packed=config.packing) for part in parts),
        *(
            partial(loss_alone, model, part, count_present_labels(part), packed=config.packing)
            for part in looked_at
        ),
    ]
    copies = _STEP_COPIES + (_EXCHANGE_COPIES if config.ranks > 1 else 0)
    try:
        least = max(peak_bytes(model, work) for work in passes)
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"train.memory_gib is {gib:g}, and this run needs more than the GPU has, even with "
            f"every layer recomputed: {_SMALLER}"
        ) from error
    least += copies * sum(tensor.nbytes for tensor in trained)
    if least > gib * GIB:
        raise UsageError(
            f"train.memory_gib is {gib:g}, and this run needs {_rounded_up(least / GIB):g} with "
            f"every layer recomputed: raise it, or {_SMALLER}"
        )
    saved: dict[Recompute, list[int]] = {}
    for how in ("full", "selective", "none"):
        set_recomputing(model, how)
        by_part = (_saved_bytes(model, part, device, config.packing) for part in parts)
        saved[how] = [max(sizes) for sizes in zip(*by_part, strict=True)]
    choice = choose(saved, _FILLED * (gib * GIB - least))
    set_recomputing(model, choice)
    return choice


def choose(saved: Mapping[Recompute, Sequence[int]], room: float) -> list[Recompute]:
    """`saved` has each layer's bytes. Matrix products are the dearest, so they are kept first."""
    choice: list[Recompute] = ["full"] * len(saved["full"])
    for how in ("selective", "none"):
        # From the last layer, whose activations are freed before any other is recomputed.
        for layer in reversed(range(len(choice))):
            if (more := saved[how][layer] - saved[choice[layer]][layer]) <= room:
                choice[layer], room = how, room - more
    return choice


def describe_choice(choice: Sequence[Recompute]) -> str:
    return (
        f"{choice.count('full')} of {len(choice)} layers are recomputed in full, "
        f"and {choice.count('selective')} in part"
    )


def peak_bytes(model: ModelWithHead, work: Callable[[], object]) -> int:
    """The most that tensors take during `work`, the model's own included."""
    if next(model.parameters()).is_cuda:
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()
    # A CPU's allocator keeps no totals, and reports only to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    results: Any = profile.kineto_results
    events = sorted(results.events(), key=lambda event: event.start_ns())
    held = sum(map(held_bytes, (*model.parameters(), *model.buffers())))
    return max(accumulate((event.nbytes() for event in events), initial=held))


def _saved_bytes(
    model: ModelWithHead, rows: Sequence[Row], device: torch.device, packed: bool
) -> list[int]:
    """What each layer saves for the backward, from a forward that holds one layer's at a time."""
    weights = {x.untyped_storage().data_ptr() for x in model.parameters() if not source_of(x)}
    held: dict[int, torch.UntypedStorage] = {}
    sizes = []

    def note(tensor: Tensor) -> None:
        if source_of(tensor):  # a weight
            return
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            held[storage.data_ptr()] = storage

    def end_layer(*_: object) -> None:
        sizes.append(sum(storage.nbytes() for storage in held.values()))
        held.clear()

    batch = collate(rows, device, packed=packed)
    with ExitStack() as hooks, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        for layer in layers_of(model):
            hooks.enter_context(layer.register_forward_hook(end_layer))
        model.hidden_at(batch.tokens, batch.places, batch.packing)
    return sizes


def _require_room(device: torch.device, gib: float) -> None:
    if device.type == "cuda":
        room = (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) / GIB
        if gib > room:
            raise UsageError(
                f"train.memory_gib is {gib:g}, and this GPU has room for "
                f"{math.floor(10 * room) / 10:g}: lower it"
            )


def _rounded_up(value: float) -> float:
    """To three digits, so that the figure in the message is a budget that works."""
    scale = 10 ** (2 - math.floor(math.log10(value)))
    return math.ceil(value * scale) / scale
