"""The model gates on a training step: its gradients, and that it repeats."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from harness.data.rows import Row
from harness.gates.engine.execution import Workload
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Figure, Report, relative_difference
from harness.gates.model import setup
from harness.gates.model.setup import BOUNDS, adapted_model, as_shipped, bound_kernels, draw_rows
from harness.models.heads import ModelWithHead
from harness.training.graphs import filled_gradient
from harness.training.lora import trainable, without_dropout
from harness.training.step import loss_and_gradient, train_step

_NEGLIGIBLE = 1e-6
_LR = 1e-3
_SLOW = {"attention": "composed"} | dict.fromkeys(
    ("routing", "experts", "sparse_attention"), "torch"
)
"""Kernels that run on no stepwise reference in a model. transformers' code for them is plain."""

Measured = tuple[Tensor, dict[str, Tensor]]
"""The logits, and each LoRA gradient."""


def gradient_parity(variant: Variant, *, stepwise: bool = False) -> Report:
    """The bound kernels against transformers' own PyTorch path, or the step-by-step references."""
    model, rows = adapted_model(variant), draw_rows(37, 64, 9, 120)
    family = variant.bench.family
    plain = family.backends("torch", variant.device, variant.precision)
    slow = {kernel: _SLOW.get(kernel, "stepwise") for kernel in plain}
    with bound_kernels(variant):
        found = logits_and_gradients(model, [rows])
    with bound_kernels(variant, slow) if stepwise else as_shipped(model, family):
        expected = logits_and_gradients(model, [rows])
    return compare_gradients(found, expected, variant)


def compare_gradients(computed: Measured, right: Measured, variant: Variant) -> Report:
    (logits, gradients), (expected_logits, expected) = computed, right
    bounds = BOUNDS[variant.precision]
    figures = [relative_difference("logits", logits, expected_logits, bounds.logits)]
    largest = max(float(gradient.norm()) for gradient in expected.values())
    skipped = 0
    for name, reference in expected.items():
        found = gradients[name]
        if max(found.norm(), reference.norm()) < _NEGLIGIBLE * largest:
            skipped += 1
            continue
        ratio_gap = abs(float(found.norm() / reference.norm()) - 1)
        figures.append(Figure(name, "1 - cosine", _cosine_gap(found, reference), bounds.cosine_gap))
        figures.append(Figure(name, "norm ratio off 1 by", ratio_gap, bounds.norm_ratio_gap))
        if bounds.gradient is not None:
            figures.append(relative_difference(name, found, reference, bounds.gradient))
    return Report(figures, {"negligible_gradients": skipped})


def loss_split(variant: Variant) -> Report:
    model, rows = adapted_model(variant), draw_rows(30, 31, 60, 12)
    bounds = BOUNDS[variant.precision]
    with bound_kernels(variant):
        whole, split = (
            torch.cat([*logits_and_gradients(model, parts)[1].values()])
            for parts in ([rows], [rows[:2], rows[2:]])
        )
    name = "LoRA gradients"
    angle = Figure(name, "1 - cosine", _cosine_gap(split, whole), bounds.split_cosine_gap)
    return Report([angle, relative_difference(name, split, whole, bounds.split)])


def logits_and_gradients(model: ModelWithHead, parts: Sequence[Sequence[Row]]) -> Measured:
    """The LoRA gradients only: those of the heads would swamp them."""
    seen: list[Tensor] = []
    with model.heads.register_forward_hook(
        lambda *call: seen.append(torch.cat([*call[2].values()], 1))
    ):
        _, gradient = loss_and_gradient(model, parts)
    tensors = trainable(model)
    pieces = gradient.double().split([tensor.numel() for tensor in tensors.values()])
    return torch.cat(seen), {
        short_name(name): piece
        for name, piece in zip(tensors, pieces, strict=True)
        if "lora_" in name
    }


def short_name(parameter: str) -> str:
    return parameter.removeprefix("backbone.base_model.model.").replace(".default.weight", "")


def _cosine_gap(found: Tensor, expected: Tensor) -> float:
    return abs(1 - float(found @ expected / (found.norm() * expected.norm())))


def training_steps(variant: Variant, *, filled: bool = False) -> Workload:
    """The last has no dropout, and so runs the joined backward of the fused layers."""

    def three_steps() -> dict[str, Tensor]:
        torch.manual_seed(variant.bench.seed)
        model = adapted_model(variant, dropout=0.1)
        optimizer = setup.make_optimizer(variant, model, _LR)
        graphs = partial(filled_gradient, model) if filled else None

        def step(*, packed: bool) -> Tensor:
            parts = [draw_rows(9, 20), draw_rows(70, 33)]
            return train_step(model, optimizer, parts, packed=packed, graphs=graphs)

        with bound_kernels(variant):
            losses = [step(packed=True), step(packed=False)]
            with without_dropout(model):
                losses.append(step(packed=True))
        return {"losses": torch.stack(losses), **trainable(model)}

    return Workload(three_steps, {}, backward=False)
