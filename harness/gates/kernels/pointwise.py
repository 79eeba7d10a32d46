"""The fused norms and gates of Qwen3.5's layers. Their weights are frozen, as in the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, ParityCases, RepeatCases, Variant, with_triton
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import references
from harness.kernels.backends import FUSED_EVIDENCE
from harness.kernels.ops import pointwise

Draw = Callable[[Variant, int, Layout], dict[str, Any]]

_EPSILON = 1e-6
# The length of a row, and the layout of the inputs and of the output's gradient.
_FORMS: dict[str, tuple[int, Layout]] = {
    "": (19, "dense"),
    "-length-1": (1, "dense"),
    "-non-contiguous": (5, "sliced"),
    "-transposed": (5, "transposed"),
}


def _activations(variant: Variant, layout: Layout, *shape: int, size: float = 1.0) -> Tensor:
    return relayout(variant.put(size * torch.randn(shape)), layout).requires_grad_()


def _plain(
    variant: Variant,
    length: int,
    layout: Layout,
    width: int = 0,
    size: float = 1.0,
    wide: bool = False,
) -> dict[str, Any]:
    width = width or variant.bench.shapes.hidden_size
    x = _activations(variant, layout, 2, length, width, size=size)
    return {"x": x, "weight": variant.put(0.3 * torch.randn(width), wide=wide), "epsilon": _EPSILON}


def _gated(variant: Variant, length: int, layout: Layout, wide: bool = False) -> dict[str, Any]:
    shapes = variant.bench.shapes
    shape = (2, length, shapes.linear_num_value_heads, shapes.linear_value_head_dim)
    return {
        "x": _activations(variant, layout, *shape),
        "gate": _activations(variant, layout, *shape, size=2.0),
        "weight": variant.put(1 + 0.3 * torch.randn(shape[-1]), wide=wide),
        "epsilon": _EPSILON,
    }


def _rotated(variant: Variant, length: int, layout: Layout, wide: bool = False) -> dict[str, Any]:
    """Every channel has an angle of its own, so that one read from its partner's place shows."""
    heads, size = variant.bench.shapes.num_attention_heads, variant.bench.shapes.head_dim
    angles = 7 * torch.rand(2, length, size // 8 * 2)
    return {
        "x": _activations(variant, layout, 2, length, heads, size),
        "weight": variant.put(0.3 * torch.randn(size), wide=wide),
        "epsilon": _EPSILON,
        "cos": variant.put(angles.cos()),
        "sin": variant.put(angles.sin()),
    }


def _opened(variant: Variant, length: int, layout: Layout, silu: bool) -> dict[str, Any]:
    shape = (2, length, variant.bench.shapes.hidden_size + 48)
    gate = _activations(variant, layout, *shape, size=3.0)
    return {"gate": gate, "x": _activations(variant, layout, *shape), "silu": silu}


def _glu_reference(gate: Tensor, x: Tensor, silu: bool) -> Tensor:
    return x * (gate if silu else 1) / (1 + (-gate).exp())


def _check(
    kernel: Function, reference: Function, draw: Draw, form: str, variant: Variant
) -> Report:
    length, layout = _FORMS[form]
    inputs = draw(variant, length, layout)
    axes = "btc" if inputs["x"].ndim == 3 else "bthc"
    named = dict.fromkeys([name for name in ("x", "gate") if name in inputs] + ["output"], axes)
    return check_parity(kernel, reference, inputs, axes=named, chunk=1, gradient_layouts=[layout])


def _workload(kernel: Function, draw: Draw, variant: Variant) -> Workload:
    return Workload(kernel, draw(variant, 1000 if variant.device == "cuda" else 5, "dense"))


def _gate(name: str, reference: Function, kinds: dict[str, Draw], extra: dict[str, Draw]) -> Gate:
    def parity(_: Variant) -> ParityCases:
        check = partial(_check, getattr(pointwise, name), reference)
        forms = {
            k + form: partial(check, draw, form) for k, draw in kinds.items() for form in _FORMS
        }
        return forms | {kind: partial(check, draw, "") for kind, draw in extra.items()}

    def repeat(_: Variant) -> RepeatCases:
        return {k: partial(_workload, getattr(pointwise, name), draw) for k, draw in kinds.items()}

    return Gate(name, with_triton, parity, repeat, triton={"fused": FUSED_EVIDENCE[name]})


NORM_GATE = _gate(
    "norm",
    references.rms_norm,
    {"plain": _plain, "gated": _gated, "rotated": _rotated},
    {
        "near-epsilon": partial(_plain, size=_EPSILON**0.5),
        "past-tile": partial(_plain, width=2560),
        "as-wide-as-the-9b": partial(_plain, width=4096),
        "plain-fp32-weight": partial(_plain, wide=True),
        "rotated-fp32-weight": partial(_rotated, wide=True),
        "gated-fp32-weight": partial(_gated, wide=True),
    },
)
GLU_GATE = _gate(
    "glu",
    _glu_reference,
    {"silu": partial(_opened, silu=True), "sigmoid": partial(_opened, silu=False)},
    {},
)
