"""The parity gate for a model whose kernels have none: float64, and finite differences.

A wrong backward is as wrong in float64, so there each gradient must also match the loss's slope.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from harness.data.rows import Row
from harness.gates.engine.gate import Variant
from harness.gates.engine.report import Figure, Report
from harness.gates.model.setup import adapted_model, bound_kernels, draw_rows
from harness.gates.model.step import compare_gradients, logits_and_gradients, short_name
from harness.models.heads import ModelWithHead
from harness.training.lora import trainable
from harness.training.step import count_present_labels, loss_alone

_STEPS = (1e-6, 2e-8)
"""The first may cross a ReLU's kink. A wrong backward is wrong at both."""
_SLOPE_BOUND, _FAINTEST = 1e-4, 1e-3
_NARROW = (torch.float32, torch.bfloat16)


class _Widened(TorchFunctionMode):
    """Model code casts to FP32 where it wants precision, which here would lose it."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

        args, kwargs = tree_map(widen, (args, kwargs or {}))
        return (Tensor.double if function is Tensor.float else function)(*args, **kwargs)


@contextmanager
def _in_float64(model: ModelWithHead) -> Iterator[None]:
    model.double()
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widened():
            yield
    finally:
        torch.set_default_dtype(before)


def against_float64(variant: Variant) -> Report:
    model, rows = adapted_model(variant), draw_rows(37, 64, 9, 120)
    with bound_kernels(variant):
        found = logits_and_gradients(model, [rows])
    with variant.bench.family.bind({}, variant.device), _in_float64(model):
        expected = logits_and_gradients(model, [rows])
    return compare_gradients(found, expected, variant)


def finite_differences(variant: Variant) -> Report:
    # One row crosses a chunk's end.
    model, rows = adapted_model(variant), draw_rows(70, 9)
    with variant.bench.family.bind({}, variant.device), _in_float64(model):
        _, gradients = logits_and_gradients(model, [rows])
        return Report(_slopes(model, rows, gradients))


def _slopes(
    model: ModelWithHead, rows: Sequence[Row], gradients: Mapping[str, Tensor]
) -> Iterator[Figure]:
    """One a layer. A's gradient comes from the same one as B's, so B's stands for both."""
    layers: dict[str, dict[Tensor, Tensor]] = defaultdict(dict)
    for name, tensor in trainable(model).items():
        if "lora_B" in name:
            layer = re.split(r"(?<=\d)\.", short_name(name))[0]
            layers[layer][tensor] = gradients[short_name(name)].view_as(tensor)
    for layer, own in layers.items():
        norms = [float(gradient.norm()) for gradient in own.values()]
        unit = max(min(norms), _FAINTEST * max(norms)) or 1.0
        # Each tensor adds about one unit to the slope. Its direction lies partly along its
        # gradient, to see the length of that, and partly at random, to see what that lacks.
        directions = {
            tensor: (gradient / size + torch.randn_like(tensor) / 8) * unit / size
            for (tensor, gradient), norm in zip(own.items(), norms, strict=True)
            if (size := max(norm, unit))
        }
        predicted = sum(float((own[tensor] * way).sum()) for tensor, way in directions.items())
        error = math.inf
        for step in _STEPS:
            error = abs(_slope(model, rows, directions, step) - predicted) / unit
            if error <= _SLOPE_BOUND:
                break
        yield Figure(f"LoRA of {layer}", "slope off by", error, _SLOPE_BOUND)


def _slope(
    model: ModelWithHead, rows: Sequence[Row], directions: Mapping[Tensor, Tensor], step: float
) -> float:
    kept, losses = {tensor: tensor.detach().clone() for tensor in directions}, []
    for sign in (1, -1, 0):
        for tensor, direction in directions.items():
            tensor.data.copy_(kept[tensor] + sign * step * direction)
        if sign:
            losses.append(float(loss_alone(model, rows, count_present_labels(rows), packed=False)))
    return (losses[0] - losses[1]) / (2 * step)
