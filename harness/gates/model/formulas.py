"""The model gates on what a training is set to do, each part against its formula."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from harness.data.batches import micro_batches
from harness.data.rows import Row
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Figure, Report, fault, relative_difference
from harness.gates.model import setup
from harness.gates.model.setup import BOUNDS, CLASSES, adapted_model, bound_kernels, draw_rows
from harness.kernels import experts, references
from harness.models.heads import ModelWithHead
from harness.training.experts import routed_layers, wrappers_of
from harness.training.lora import adapted_layers, trainable
from harness.training.step import train_step
from harness.training.targets import adapted_names

_RATES, _BETAS, _EPSILON = (1e-3, 2e-3), (0.9, 0.999), 1e-8
_UPDATE_BOUND = 1e-4


def lora_layers(variant: Variant) -> Report:
    """Just the targets are adapted, and each adds its delta at LoRA's scale, or at rsLoRA's."""
    training, bound = variant.bench.training, BOUNDS[variant.precision].padding
    scale = setup.ALPHA[training.rslora] / (
        math.sqrt(setup.RANK) if training.rslora else setup.RANK
    )
    model = adapted_model(variant)
    backbone = cast(Any, model.backbone).get_base_model()
    adapted = adapted_layers(backbone)
    figures: dict[str, Figure] = {}

    def compare(name: str, layer: Any, inputs: tuple[Tensor], found: Tensor) -> None:
        a, b = (factor["default"].weight.double() for factor in (layer.lora_A, layer.lora_B))
        delta = scale * inputs[0].double() @ a.T @ b.T
        figures[name] = relative_difference(name, found, layer.base_layer(*inputs) + delta, bound)

    def compare_routed(name: str, layer: Any, inputs: tuple[Tensor, ...], found: Tensor) -> None:
        expected = _merged_experts(layer, scale, *inputs)
        for path in (f"{name}.{stack}" for stack in wrappers_of(layer)):
            figures[path] = relative_difference(path, found, expected, bound)

    for name, layer in adapted.items():
        if not wrappers_of(layer):
            layer.register_forward_hook(partial(compare, name))
    for name, layer in routed_layers(backbone).items():
        layer.register_forward_hook(partial(compare_routed, name))
    with bound_kernels(variant, backward=False), torch.no_grad():
        setup.all_logits(model, draw_rows(37, 9))
    for name in sorted(adapted.keys() - figures.keys()):
        figures[name] = fault(name, "it is adapted, and the model never called it")
    wanted = adapted_names(setup.tiny_base(variant), training.targets)
    for name in sorted(wanted ^ adapted.keys()):
        problem = "a target has no delta" if name in wanted else "it is adapted, and is no target"
        figures[name] = fault(name, problem)
    return Report(figures.values())


def _merged_experts(layer: Any, scale: float, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """In float64. PEFT says which factors are whose, and the scale is the gate's own."""
    base = layer.get_base_layer()
    stacks = {name: getattr(base, name).double() for name in experts.stack_names(base)}
    for name, wrapper in wrappers_of(layer).items():
        unscaled = wrapper.get_delta_weight("default").double() / wrapper.scaling["default"]
        stacks[name] = stacks[name] + scale * unscaled
    up, down = stacks.values()
    activation = experts.activation_of(base)
    return references.experts(x.double(), chosen, weights.double(), up, down, activation)


def two_steps(variant: Variant) -> Report:
    """Real steps: the loss, the gradients after any clipping, and AdamW's update with any decay."""
    model, bounds = adapted_model(variant), BOUNDS[variant.precision]
    optimizer = setup.make_optimizer(variant, model, _RATES[0])
    decay, limit = setup.optimizer_settings(variant)
    parameters = list(trainable(model).values())
    decays = _flat(torch.full_like(tensor, tensor.ndim > 1) for tensor in parameters)  # no bias
    mean = square = torch.zeros((), dtype=torch.float64)
    figures = []
    with bound_kernels(variant):
        for step, lr in enumerate(_RATES, start=1):
            rows, before = draw_rows(13, 20, 5, 9), _flat(parameters)
            loss = _loss_by_row(model, rows)
            gradient = _flat(torch.autograd.grad(loss, parameters))
            norm, optimizer.lr = float(gradient.norm()), lr
            if limit and step == 2:  # a gradient within the limit must be left as it is
                optimizer.max_grad_norm = limit = 2 * norm
            clipped = gradient * limit / norm if limit and norm > limit else gradient
            parts = micro_batches(rows, 3, packed=True)
            found_loss = train_step(model, optimizer, parts, packed=True).cpu()
            found = _flat([cast(Tensor, optimizer.weights.grad)])
            # From the gradient that the step had: Adam turns rounding near zero into a full step.
            mean = _BETAS[0] * mean + (1 - _BETAS[0]) * found
            square = _BETAS[1] * square + (1 - _BETAS[1]) * found.square()
            spread = (square / (1 - _BETAS[1] ** step)).sqrt() + _EPSILON
            update = -lr * (mean / (1 - _BETAS[0] ** step) / spread + decay * decays * before)
            figures += [
                relative_difference("loss", found_loss, loss.cpu(), bounds.padding, step=step),
                relative_difference("gradients", found, clipped, bounds.split, step=step),
                relative_difference(
                    "update", _flat(parameters) - before, update, _UPDATE_BOUND, step=step
                ),
            ]
            if step == 1 and not norm > (limit or 1):  # a clipping that was left on would be at 1
                figures.append(fault("gradients", "they are too small for clipping to show"))
    return Report(figures)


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
