"""The fused norms and gates of the layers. Their weights are frozen, as in the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from harness.gates.engine.execution import Function, Layout, Workload, relayout
from harness.gates.engine.gate import Gate, Variant, present, with_triton
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.kernels import references
from harness.kernels.backends import FUSED_EVIDENCE
from harness.kernels.ops import pointwise

_EPSILON = 1e-6


@frozen
class _Form:
    length: int
    layout: Layout = "dense"
    """Of the inputs, and of the output's gradient."""


Draw = Callable[[Variant, _Form], dict[str, Any]]
_FORMS = {
    "": _Form(19),
    "-length-1": _Form(1),
    "-non-contiguous": _Form(5, "sliced"),
    "-transposed": _Form(5, "transposed"),
}


def _activations(variant: Variant, form: _Form, *shape: int, size: float = 1.0) -> Tensor:
    drawn = size * torch.randn(2, form.length, *shape)
    return relayout(variant.put(drawn), form.layout).requires_grad_()


def _plain(
    variant: Variant, form: _Form, width: int = 0, size: float = 1.0, wide: bool = False
) -> dict[str, Any]:
    width = width or variant.bench.shapes.hidden_size
    x = _activations(variant, form, width, size=size)
    return {"x": x, "weight": variant.put(0.3 * torch.randn(width), wide=wide), "epsilon": _EPSILON}


def _gated(variant: Variant, form: _Form, wide: bool = False) -> dict[str, Any]:
    shapes = variant.bench.shapes
    shape = (shapes.linear_num_value_heads, shapes.linear_value_head_dim)
    return {
        "x": _activations(variant, form, *shape),
        "gate": _activations(variant, form, *shape, size=2.0),
        "weight": variant.put(1 + 0.3 * torch.randn(shape[-1]), wide=wide),
        "epsilon": _EPSILON,
    }


def _rotated(variant: Variant, form: _Form, wide: bool = False, share: int = 4) -> dict[str, Any]:
    """Every channel has an angle of its own, so that one read from its partner's place shows."""
    heads, size = variant.bench.shapes.num_attention_heads, variant.bench.shapes.head_dim
    angles = 7 * torch.rand(2, form.length, size // (2 * share) * 2)
    return {
        "x": _activations(variant, form, heads, size),
        "weight": variant.put(0.3 * torch.randn(size), wide=wide),
        "epsilon": _EPSILON,
        "cos": variant.put(angles.cos()),
        "sin": variant.put(angles.sin()),
    }


def _residual(variant: Variant, form: _Form, adds: bool = True) -> dict[str, Any]:
    inputs = _plain(variant, form)
    return inputs | {"branch": _activations(variant, form, len(inputs["weight"])) if adds else None}


def _norm(**inputs: Any) -> Any:
    if "branch" not in inputs:
        return pointwise.norm(**inputs)
    return dict(zip(("stream", "output"), pointwise.residual_norm(**inputs), strict=True))


def _norm_reference(x: Tensor, **inputs: Any) -> Any:
    if "branch" not in inputs:
        return references.rms_norm(x, **inputs)
    stream = x + (0 if (branch := inputs.pop("branch")) is None else branch)
    return {"stream": stream, "output": references.rms_norm(stream, **inputs)}


def _opened(variant: Variant, form: _Form, silu: bool) -> dict[str, Any]:
    width = variant.bench.shapes.hidden_size + 48
    gate = _activations(variant, form, width, size=3.0)
    return {"gate": gate, "x": _activations(variant, form, width), "silu": silu}


def _glu_reference(gate: Tensor, x: Tensor, silu: bool) -> Tensor:
    return x * (gate if silu else 1) / (1 + (-gate).exp())


def _gate(
    name: str, kernel: Function, reference: Function, kinds: dict[str, Draw], extra: dict[str, Draw]
) -> Gate:
    """Each of `kinds` is checked in every form, and repeated; each of `extra` is checked once."""

    def check(draw: Draw, form: _Form, variant: Variant) -> Report:
        inputs = draw(variant, form)
        letters = "btc" if inputs["x"].ndim == 3 else "bthc"
        axes = present(dict.fromkeys(("x", "gate", "output"), letters), inputs, ["output"])
        return check_parity(
            kernel, reference, inputs, axes=axes, chunk=1, gradient_layouts=[form.layout]
        )

    def workload(draw: Draw, variant: Variant) -> Workload:
        length = 1000 if variant.device == "cuda" else 5
        return Workload(kernel, draw(variant, _Form(length)))

    parity = {
        kind + suffix: partial(check, draw, form)
        for kind, draw in kinds.items()
        for suffix, form in _FORMS.items()
    }
    parity |= {kind: partial(check, draw, _FORMS[""]) for kind, draw in extra.items()}
    repeat = {kind: partial(workload, draw) for kind, draw in kinds.items()}
    triton = {"fused": FUSED_EVIDENCE[name]}
    return Gate(name, with_triton, lambda _: parity, lambda _: repeat, triton)


NORM_GATE = _gate(
    "norm",
    _norm,
    _norm_reference,
    {"plain": _plain, "gated": _gated, "rotated": _rotated, "residual": _residual},
    {
        "residual-no-branch": partial(_residual, adds=False),
        "near-epsilon": partial(_plain, size=_EPSILON**0.5),
        "past-tile": partial(_plain, width=2560),
        "as-wide-as-the-9b": partial(_plain, width=4096),
        "plain-fp32-weight": partial(_plain, wide=True),
        "rotated-fp32-weight": partial(_rotated, wide=True),
        "rotated-whole": partial(_rotated, wide=True, share=1),
        "gated-fp32-weight": partial(_gated, wide=True),
    },
)
GLU_GATE = _gate(
    "glu",
    lambda **inputs: pointwise.glu(**inputs),  # found at each call, so that a fault can be planted
    _glu_reference,
    {"silu": partial(_opened, silu=True), "sigmoid": partial(_opened, silu=False)},
    {},
)
