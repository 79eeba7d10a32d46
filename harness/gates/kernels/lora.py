"""Our layers that train, against float64. The fused one's output must also be `delta`'s."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import cross_entropy, silu

from harness.gates.engine.execution import Layout, Workload, relayout
from harness.gates.engine.gate import (
    Gate,
    ParityCases,
    RepeatCases,
    Variant,
    each_backend,
    fused_product,
)
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.gates.repeat import bit_difference
from harness.kernels.backends import FUSED_EVIDENCE
from harness.kernels.ops import delta_fused, lora, loss, pointwise
from harness.kernels.ops.delta import Factors
from harness.kernels.portable import PORTABLE
from harness.kernels.portable.entering import portably
from harness.kernels.portable.lora import adapted_linear as portable_linear

_SCALE = 1.7
_VOCABULARY = 248_320  # Qwen3.5's
_AXES = {"x": "btc", "output": "btc", "a": "hc", "b": "ch"}


@frozen
class _Case:
    tokens: int
    outputs: int
    inputs: int
    rank: int
    bias: bool = False
    dropout: bool = False
    layout: Layout = "dense"


def _cases(variant: Variant) -> dict[str, _Case]:
    cases = {
        "few-tokens": _Case(3, 80, 96, 8),
        "past-tile": _Case(35, 144, 160, 40, bias=True),
        "dropout": _Case(35, 144, 96, 8, dropout=True),
        "non-contiguous": _Case(9, 48, 80, 5, layout="sliced"),
        "transposed": _Case(9, 35, 77, 5, layout="transposed"),
        "several-parts": _Case(520, 272, 32, 16),
    }
    if variant.device == "cuda":
        cases["many"] = _Case(550, 4096, 1024, 8)
        cases["large"] = _Case(2050, 4096, 1024, 8)
        cases["large-rank"] = _Case(2050, 4096, 1024, 40)
        cases["large-dropout"] = _Case(2050, 4096, 1024, 8, dropout=True)
        cases["large-narrow"] = _Case(4100, 32, 1024, 8)
    return cases


def _draw(case: _Case, variant: Variant) -> dict[str, Any]:
    """The delta is as large as the base product, so that neither hides the other in `dx`."""

    def stored(*shape: int, deviation: float = 1.0) -> Tensor:
        return variant.put((torch.randn(shape) * deviation).bfloat16())

    def trained(*shape: int) -> Tensor:
        return variant.put(torch.randn(shape) * shape[1] ** -0.5, wide=True).requires_grad_()

    inputs = {
        "x": relayout(stored(2, case.tokens, case.inputs), case.layout).requires_grad_(),
        "weight": stored(case.outputs, case.inputs, deviation=_SCALE * case.inputs**-0.5),
        "a": trained(case.rank, case.inputs),
        "b": trained(case.outputs, case.rank),
    }
    if case.bias:
        inputs["bias"] = stored(case.outputs)
    if case.dropout:
        inputs["dropped"] = stored(2, case.tokens, case.inputs).requires_grad_()
    return inputs | {"scale": _SCALE}


def _reference(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float, **optional: Tensor
) -> Tensor:
    delta = optional.get("dropped", x) @ (scale * b @ a).T
    return x @ weight.T + delta + optional.get("bias", 0)


def _with_exact_factors(tensors: dict[str, Tensor], variant: Variant) -> dict[str, Tensor]:
    """The forward keeps 16 bits of the factors, which the interpreter's bound has no room for."""
    if variant.precision != "fp32":
        return tensors
    return {name: tensor.bfloat16().float() for name, tensor in tensors.items()}


def _check(case: _Case, variant: Variant) -> Report:
    inputs = _draw(case, variant)
    exact = _with_exact_factors({name: inputs[name] for name in "ab"}, variant)
    report = check_parity(
        lora.adapted_linear, _reference, inputs | exact, axes=_AXES, gradient_layouts=[case.layout]
    )
    if case.dropout:
        return report
    with torch.no_grad():
        trained, scored = lora.adapted_linear(**inputs), _as_scored(**inputs)
    same = bit_difference("output", trained.cpu(), scored.cpu(), "the delta layer that scores")
    return Report([*report.figures, same]).required()


def _check_portable(case: _Case, variant: Variant) -> Report:
    kernel, inputs = portably(portable_linear), _draw(case, variant)
    return check_parity(kernel, _reference, inputs, axes=_AXES, gradient_layouts=[case.layout])


def _as_scored(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, scale: float, bias: Tensor | None = None
) -> Tensor:
    """The `delta` gate holds this one to a single rounding."""
    a, b = delta_fused.pack(Factors(a, b, scale), x.dtype)
    rows = x.flatten(0, 1)
    out = rows.new_empty(len(rows), len(weight))
    return delta_fused.fused(rows, weight, Factors(a, b, scale), bias, out)


def _draw_joined(variant: Variant) -> dict[str, Any]:
    """Three layers on one input. Two are as wide as each other, so that a swap can run."""
    tokens, wide, inputs = (2050, 4096, 1024) if variant.device == "cuda" else (9, 80, 96)
    drawn = [_draw(_Case(tokens, outputs, inputs, 8), variant) for outputs in (wide, 32, 32)]
    tensors = {f"{key}{n}": own[key] for n, own in enumerate(drawn) for key in ("weight", *"ab")}
    return {"x": drawn[0]["x"]} | _with_exact_factors(tensors, variant)


def _by_layer(tensors: dict[str, Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
    return [(tensors[f"weight{n}"], tensors[f"a{n}"], tensors[f"b{n}"]) for n in range(3)]


def _joined(x: Tensor, **tensors: Tensor) -> tuple[Tensor, ...]:
    weights, a, b = zip(*_by_layer(tensors), strict=True)
    results = [lora.empty_results(x, factor) for factor in b]
    with torch.no_grad():
        for n, own in enumerate(results):
            lora.adapted_linear(x=x, weight=weights[n], a=a[n], b=b[n], scale=_SCALE, into=own)
    return lora.join_backward(results, x=x, weights=weights, a=a, b=b, scale=_SCALE)


def _check_joined(variant: Variant) -> Report:
    def reference(x: Tensor, **tensors: Tensor) -> list[Tensor]:
        return [_reference(x, *layer, _SCALE) for layer in _by_layer(tensors)]

    axes = {f"{name}{n}": _AXES[name] for n in range(3) for name in ("output", *"ab")}
    return check_parity(_joined, reference, _draw_joined(variant), axes=axes | {"x": _AXES["x"]})


def _gated_cases(variant: Variant) -> dict[str, _Case]:
    cases = {
        "gated": _Case(35, 48, 144, 8, bias=True),
        "gated-non-contiguous": _Case(9, 48, 80, 5, layout="sliced"),
        "gated-several-parts": _Case(260, 32, 32, 16),
    }
    large = {"gated-large": _Case(2050, 4096, 1024, 8)}
    return cases | (large if variant.device == "cuda" else {})


def _draw_gated(case: _Case, variant: Variant) -> dict[str, Any]:
    inputs, gate = _draw(case, variant), _draw(case, variant)["x"]
    return (
        inputs
        | _with_exact_factors({name: inputs[name] for name in "ab"}, variant)
        | {"gate": gate}
    )


def _gated(gate: Tensor, x: Tensor, bias: Tensor | None = None, **layer: Any) -> Tensor:
    def fill(into: lora.Results) -> Tensor:
        gated = pointwise.glu(gate=gate, x=x, silu=True)
        return lora.adapted_linear(x=gated, bias=bias, into=into, **layer)

    return lora.gated_linear(fill, gate=gate, x=x, **layer)


def _check_gated(case: _Case, variant: Variant) -> Report:
    def reference(gate: Tensor, x: Tensor, **layer: Any) -> Tensor:
        return _reference(x * silu(gate), **layer)

    inputs, axes = _draw_gated(case, variant), _AXES | {"gate": _AXES["x"]}
    return check_parity(_gated, reference, inputs, axes=axes, gradient_layouts=[case.layout])


def _check_output_layer(variant: Variant) -> Report:
    drawn = _draw(_Case(9, 144, 96, 1, bias=True), variant)
    inputs = {name: drawn[name] for name in ("x", "weight", "bias")}
    return check_parity(lora.wide_linear, lambda x, weight, bias: x @ weight.T + bias, inputs)


def _draw_loss(vocabulary: int, spread: float, variant: Variant) -> dict[str, Any]:
    """The first token and the last are labels, and so is one row's likeliest."""
    drawn = _draw(_Case(4, vocabulary, 64, 1, bias=True), variant)
    x, weight, bias = spread * drawn["x"].detach().flatten(0, 1), drawn["weight"], drawn["bias"]
    labels = torch.randint(vocabulary, (len(x),)).to(x.device)
    labels[0], labels[1], labels[2] = 0, vocabulary - 1, (weight @ x[2]).argmax()
    return {"x": x.requires_grad_(), "weight": weight, "bias": bias, "labels": labels, "count": 11}


def _check_loss(vocabulary: int, spread: float, variant: Variant) -> Report:
    def reference(x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, count: int) -> Tensor:
        return cross_entropy(x @ weight.T + bias, labels, reduction="none").sum() / count

    inputs = _draw_loss(vocabulary, spread, variant)
    return check_parity(loss.linear_cross_entropy, reference, inputs, gradient_layouts=["dense"])


def _losses(variant: Variant) -> dict[str, tuple[int, float]]:
    """The vocabulary, and a factor on the logits: at 32, their exponential would overflow."""
    cases = {"loss": (203, 1.0), "loss-large-logits": (203, 32.0)}
    return cases | ({"loss-wide": (_VOCABULARY, 2.0)} if variant.device == "cuda" else {})


def _parity(variant: Variant) -> ParityCases:
    if variant.backend == PORTABLE:
        return {name: partial(_check_portable, case) for name, case in _cases(variant).items()}
    adapted = {name: partial(_check, case) for name, case in _cases(variant).items()}
    losses = {name: partial(_check_loss, *case) for name, case in _losses(variant).items()}
    gated = {name: partial(_check_gated, case) for name, case in _gated_cases(variant).items()}
    others = {"joined": _check_joined, "output-layer": _check_output_layer}
    return {**adapted, **gated, **others, **losses}


def _repeat(variant: Variant) -> RepeatCases:
    def adapted(name: str, variant: Variant) -> Workload:
        return Workload(lora.adapted_linear, _draw(_cases(variant)[name], variant))

    def with_loss(name: str, variant: Variant) -> Workload:
        return Workload(loss.linear_cross_entropy, _draw_loss(*_losses(variant)[name], variant))

    def gated(name: str, variant: Variant) -> Workload:
        return Workload(_gated, _draw_gated(_gated_cases(variant)[name], variant))

    def portable(name: str, variant: Variant) -> Workload:
        return Workload(portably(portable_linear), _draw(_cases(variant)[name], variant))

    if variant.backend == PORTABLE:
        name = "large" if variant.device == "cuda" else "few-tokens"
        return {name: partial(portable, name)}
    chosen = {"few-tokens": adapted, "gated-non-contiguous": gated, "loss": with_loss}
    if variant.device == "cuda":
        chosen = {"large": adapted, "large-narrow": adapted, "loss-wide": with_loss}
        chosen["gated-large"] = gated
    joined = {"joined": lambda variant: Workload(_joined, _draw_joined(variant))}
    return {name: partial(workload, name) for name, workload in chosen.items()} | joined


def _variants(device: str, backends: Sequence[str]) -> list[tuple[str, str]]:
    portable = [name for name in backends if name == PORTABLE]
    return each_backend(device, portable) + fused_product(device, backends)


GATE = Gate("lora", _variants, _parity, _repeat, triton={"fused": FUSED_EVIDENCE["lora"]})
