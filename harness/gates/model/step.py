"""The model gates on a training step: its gradients, its update, and that it repeats."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor

from harness.data.batches import micro_batches
from harness.data.rows import Row
from harness.gates.engine.execution import Workload
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Figure, Report, relative_difference
from harness.gates.model import setup
from harness.gates.model.setup import BOUNDS, CLASSES, adapted_model, bound_kernels, draw_rows
from harness.models.heads import ModelWithHead
from harness.training.lora import trainable
from harness.training.step import loss_and_gradient, make_optimizer, train_step, weights_of

_NEGLIGIBLE = 1e-6
_LR, _BETAS, _EPSILON = 1e-3, (0.9, 0.999), 1e-8
_UPDATE_BOUND = 1e-4


def gradient_parity(variant: Variant, *, stepwise: bool = False) -> Report:
    """The bound kernels against transformers' own PyTorch path, or the step-by-step references."""
    model, rows = adapted_model(variant), draw_rows(37, 64, 9, 120)
    bounds = BOUNDS[variant.precision]
    family = variant.bench.family
    slow = {"attention": "composed"} | dict.fromkeys(family.kernels("torch"), "stepwise")
    with bound_kernels(variant):
        logits, gradients = _logits_and_gradients(model, [rows])
    with bound_kernels(variant, slow) if stepwise else family.as_shipped(model.backbone):
        expected_logits, expected = _logits_and_gradients(model, [rows])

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
            torch.cat([*_logits_and_gradients(model, parts)[1].values()])
            for parts in ([rows], [rows[:2], rows[2:]])
        )
    name = "LoRA gradients"
    angle = Figure(name, "1 - cosine", _cosine_gap(split, whole), bounds.split_cosine_gap)
    return Report([angle, relative_difference(name, split, whole, bounds.split)])


def _logits_and_gradients(
    model: ModelWithHead, parts: Sequence[Sequence[Row]]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The LoRA gradients only: those of the heads would swamp them."""
    seen: list[Tensor] = []
    with model.heads.register_forward_hook(
        lambda *call: seen.append(torch.cat([*call[2].values()], 1))
    ):
        _, gradient = loss_and_gradient(model, parts)
    tensors = trainable(model)
    pieces = gradient.double().split([tensor.numel() for tensor in tensors.values()])
    return torch.cat(seen), {
        name.removeprefix("backbone.base_model.model.").replace(".default.weight", ""): piece
        for name, piece in zip(tensors, pieces, strict=True)
        if "lora_" in name
    }


def _cosine_gap(found: Tensor, expected: Tensor) -> float:
    return abs(1 - float(found @ expected / (found.norm() * expected.norm())))


def against_formulas(variant: Variant) -> Report:
    """Two real steps: the loss, the clipped gradients and AdamW's update, each worked out anew."""
    model, bounds = adapted_model(variant), BOUNDS[variant.precision]
    optimizer, parameters = make_optimizer(model, _LR), list(trainable(model).values())
    mean = square = torch.zeros((), dtype=torch.float64)
    figures = []
    with bound_kernels(variant):
        for step in (1, 2):
            rows, before = draw_rows(13, 20, 5, 9), _flat(parameters)
            loss = _loss_by_row(model, rows)
            gradient = _flat(torch.autograd.grad(loss, parameters))
            clipped = gradient / gradient.norm().clamp(min=1)
            parts = micro_batches(rows, 3, packed=True)
            found_loss = train_step(model, optimizer, parts, packed=True).cpu()
            found = _flat([cast(Tensor, weights_of(optimizer).grad)])
            # From the gradient that the step had: Adam turns rounding near zero into a full step.
            mean = _BETAS[0] * mean + (1 - _BETAS[0]) * found
            square = _BETAS[1] * square + (1 - _BETAS[1]) * found.square()
            spread = (square / (1 - _BETAS[1] ** step)).sqrt() + _EPSILON
            update = -_LR * mean / (1 - _BETAS[0] ** step) / spread
            figures += [
                relative_difference("loss", found_loss, loss.cpu(), bounds.padding, step=step),
                relative_difference("gradients", found, clipped, bounds.split, step=step),
                relative_difference(
                    "update", _flat(parameters) - before, update, _UPDATE_BOUND, step=step
                ),
            ]
    return Report(figures)


def training_steps(variant: Variant) -> Workload:
    def three_steps() -> dict[str, Tensor]:
        torch.manual_seed(variant.bench.seed)
        model = adapted_model(variant, dropout=0.1)
        optimizer = make_optimizer(model, _LR)
        with bound_kernels(variant):
            losses = [
                train_step(model, optimizer, [draw_rows(9, 20), draw_rows(70, 33)], packed=packed)
                for packed in (True, False, True)
            ]
        return {"losses": torch.stack(losses), **trainable(model)}

    return Workload(three_steps, {}, backward=False)


def _loss_by_row(model: ModelWithHead, rows: Sequence[Row]) -> Tensor:
    logits = setup.all_logits(model, rows).double().split(list(CLASSES.values()), dim=1)
    means = []
    for head, by_row in zip(CLASSES, logits, strict=True):
        labelled = [(x, row.labels[head]) for x, row in zip(by_row, rows, strict=True)]
        surprises = [x.logsumexp(0) - x[label] for x, label in labelled if label >= 0]
        means.append(torch.stack(surprises).mean())
    return torch.stack(means).sum()


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double().cpu()
