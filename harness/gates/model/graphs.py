"""The model gates of `train.graphs`."""

from collections.abc import Sequence

import torch
from attrs import evolve

from harness.data.batches import collate
from harness.data.rows import Row
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Report, fault, relative_difference
from harness.gates.model import setup
from harness.gates.model.setup import BOUNDS, adapted_model, bound_kernels, draw_rows
from harness.kernels.portable import PORTABLE
from harness.models.placement import Placement
from harness.models.quantization import SENSITIVE
from harness.training.graphs import Graphs, filled_gradient
from harness.training.recompute import recompute_layers
from harness.training.step import batch_gradient, count_present_labels

# The first and the last share a bucket, with other counts of rows, tokens and chunks.
_BATCHES = ((70, 9, 128, 3), (300, 64, 1, 200, 90), (5, 65, 30, 1, 2, 100))
_PADDED_BATCHES = ((70, 9, 96), (40, 3), (5, 65, 30))
_LR = 1e-3


def _batches(variant: Variant) -> Sequence[Sequence[int]]:
    return _PADDED_BATCHES if variant.backend == PORTABLE else _BATCHES


def filler_rows(variant: Variant) -> Report:
    """What fills a bucket, even an empty row, adds nothing to the loss or the gradients."""
    model, rows = adapted_model(variant), draw_rows(*_batches(variant)[1])
    bounds, counts = BOUNDS[variant.precision], count_present_labels(rows)
    with bound_kernels(variant):
        plain = batch_gradient(model, collate(rows, variant.device, packed=True), counts)
        filled = filled_gradient(model, rows, counts)
    lora = slice(setup.count_factors(model))
    return Report(
        [
            relative_difference("loss", filled[-1], plain[-1], bounds.padding),
            relative_difference("LoRA gradients", filled[lora], plain[lora], bounds.split),
        ]
    )


def replays(
    variant: Variant, *, dropout: float, generates: bool, recompute: bool = False
) -> Report:
    """A graph gives the model's bits on other rows and weights than it was captured with."""
    placement = Placement(variant.device, SENSITIVE) if variant.bench.quantize else None
    base = setup.tiny_base(variant, head=True, placement=placement)
    model, pairs = adapted_model(variant, dropout, base, generates=generates), {}
    if recompute:
        recompute_layers(model, graphs=True)
    batches = [_draw(lengths, generates) for lengths in _batches(variant)]
    optimizer = setup.make_optimizer(variant, model, _LR)
    with bound_kernels(variant) as usage:
        graphs = Graphs(model, usage)
        for step, rows in enumerate(batches, start=1):
            counts = count_present_labels(rows)
            torch.manual_seed(step)
            eager = filled_gradient(model, rows, counts)
            torch.manual_seed(step)
            pairs[f"gradients and loss of step {step}"] = (eager, graphs(rows, counts))
            optimizer.step(eager[:-1])
    if len(graphs.captured) == len(batches):
        return Report([fault("graphs", "none was replayed on other rows")])
    return setup.same_bits(pairs, "the graphs")


def _draw(lengths: Sequence[int], generates: bool) -> list[Row]:
    if not generates:
        return draw_rows(*lengths)
    rows = draw_rows(*(max(length, 2) for length in lengths))
    return [evolve(row, labels={}, start=1) for row in rows]
