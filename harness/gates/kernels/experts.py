"""A mixture of experts in its two parts: the routing, and the experts of tokens already routed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from attrs import evolve, frozen
from torch import Tensor

from harness.gates.engine.execution import Layout, Workload, relayout
from harness.gates.engine.gate import Gate, Variant, each_backend, with_triton
from harness.gates.engine.report import Figure, Report
from harness.gates.parity import check_parity
from harness.kernels import experts, references, routing
from harness.kernels.backends import FUSED_EVIDENCE
from harness.kernels.experts import Activation, Stack
from harness.kernels.ops.delta import Factors
from harness.models.shapes import Experts

_NARROW, _FEW, _RANK, _SCALE = 64, 12, 5, 1.5


@frozen
class _Routing:
    tokens: int = 70
    levels: int | None = None
    """With it the logits take only so many values, and so tie."""
    normalise: bool = True
    sigmoid: bool = False
    groups: int = 1
    layout: Layout = "dense"


_ROUTINGS = {
    "softmax": _Routing(),
    "softmax-not-normalised": _Routing(normalise=False),
    "ties": _Routing(levels=40),
    "all-tied": _Routing(levels=1),
    "sigmoid-with-bias": _Routing(sigmoid=True),
    "sigmoid-ties": _Routing(sigmoid=True, levels=40),
    "groups": _Routing(sigmoid=True, groups=4),
    "groups-tied": _Routing(sigmoid=True, groups=4, levels=3),
    "one-token": _Routing(tokens=1),
    "non-contiguous": _Routing(layout="transposed"),
}


def _draw_routing(case: _Routing, variant: Variant) -> dict[str, Any]:
    sizes = variant.bench.shapes.experts or Experts()
    count = -(-max(sizes.count, 2 * sizes.top_k, 8) // case.groups) * case.groups
    # On a coarse grid two merits are equal or far apart, so that there is one right choice.
    levels = case.levels or 129
    logits = (torch.randint(levels, (case.tokens, count)) - levels // 2) * (4 / max(levels - 1, 1))
    inputs = {
        "logits": relayout(variant.put(logits), case.layout).requires_grad_(),
        "top_k": max(sizes.top_k, 2),
        "normalise": case.normalise,
    }
    if not case.sigmoid:
        return inputs
    rule = {"groups": case.groups, "kept_groups": max(case.groups // 2, 1), "scale": 2.5}
    return inputs | rule | {"bias": variant.put(_clear_bias(count), wide=True)}


def _clear_bias(count: int) -> Tensor:
    """Larger than any difference of scores, or zero: added to them, it makes no near tie."""
    return 2.0 * (torch.rand(count) < 0.02).index_fill(0, torch.tensor(count - 1), True)


def _check_routing(case: _Routing, variant: Variant) -> Report:
    inputs = _draw_routing(case, variant)
    found, expected = (
        route(**inputs | {"logits": inputs["logits"].detach().to(dtype)})[1]
        for route, dtype in ((routing.route, variant.dtype), (references.route, torch.float64))
    )
    wrong = int((found != expected).any(1).sum())
    choice = Report([Figure("chosen", "tokens with other experts", wrong, 0)]).required()
    weights = check_parity(
        lambda **given: routing.route(**given)[0],
        lambda **given: references.route(**given)[0],
        inputs,
        axes={"logits": "t.", "weights": "t."},
        chunk=1,
        outputs=["weights"],
    )
    return Report([*choice.figures, *weights.figures])


def _routing_workload(variant: Variant) -> Workload:
    case = _Routing(4000 if variant.device == "cuda" else 70, levels=40)
    return Workload(routing.route, _draw_routing(case, variant), ("weights", "chosen"))


ROUTING_GATE = Gate(
    "routing",
    lambda device, _wanted: each_backend(device, ["torch"]),
    parity=lambda _: {name: partial(_check_routing, case) for name, case in _ROUTINGS.items()},
    repeat=lambda _: {"ties": _routing_workload},
)


@frozen
class _Mixture:
    tokens: int = 21
    activation: Activation = "swiglu"
    real: str = ""
    """`count` or `sizes`: both at once would take gigabytes in float64."""
    crowded: bool = False
    """Every token goes to the same experts, and the others to none."""
    lora: bool = False
    native: bool = False
    layout: Layout = "dense"


_MIXTURES = {
    "real-count": _Mixture(real="count"),
    "real-sizes": _Mixture(tokens=5, real="sizes"),
    "one-token": _Mixture(tokens=1),
    "past-tile": _Mixture(tokens=70),
    "crowded": _Mixture(tokens=70, crowded=True),
    "squared-relu": _Mixture(activation="relu2"),
    "non-contiguous": _Mixture(layout="sliced"),
    "non-contiguous-transposed": _Mixture(layout="transposed"),
    "lora": _Mixture(tokens=70, lora=True),
    "lora-crowded": _Mixture(lora=True, crowded=True),
}
_AS_SCORED = _Mixture(lora=True, native=True)


def _draw_mixture(case: _Mixture, variant: Variant) -> dict[str, Any]:
    real, put = variant.bench.shapes.experts or Experts(), variant.put
    sizes = evolve(real, hidden_size=_NARROW + 8, intermediate_size=_NARROW // 2)
    if case.real == "sizes" and variant.device == "cuda":
        sizes = real
    count = real.count if case.real == "count" else max(_FEW, real.top_k + 2)
    width, inner = sizes.hidden_size, sizes.intermediate_size
    shapes = {"up": (inner * (1 + (case.activation == "swiglu")), width), "down": (width, inner)}
    order = torch.rand(1 if case.crowded else case.tokens, count).argsort(1)
    x, weights = put(torch.randn(case.tokens, width)), torch.rand(case.tokens, real.top_k)
    inputs: dict[str, Any] = {
        "x": relayout(x, case.layout).requires_grad_(),
        "chosen": order[:, : real.top_k].expand(case.tokens, -1).to(variant.device),
        "weights": put(weights, wide=True).requires_grad_(),
        "activation": case.activation,
    }
    for name, (outputs, size) in shapes.items():
        inputs[name] = put(torch.randn(count, outputs, size) / size**0.5)
        if case.lora:
            a, b = torch.randn(count, _RANK, size) / size**0.5, torch.randn(count, outputs, _RANK)
            inputs[f"{name}_a"] = put(a, wide=True).requires_grad_()
            inputs[f"{name}_b"] = put(0.2 * b, wide=True).requires_grad_()
    return inputs


def _mix(backend: str, native: bool, activation: Activation, **given: Tensor) -> Tensor:
    def stack(name: str) -> Stack:
        a, b = given.get(f"{name}_a"), given.get(f"{name}_b")
        return Stack(given[name], None if a is None or b is None else Factors(a, b, _SCALE), native)

    routed = (given["x"], given["chosen"], given["weights"])
    return experts.mix(backend, *routed, stack("up"), stack("down"), activation)


def _merged_reference(**given: Any) -> Tensor:
    for name in ("up", "down") if "up_a" in given else ():
        delta = _SCALE * given.pop(f"{name}_b") @ given.pop(f"{name}_a")
        given[name] = (given[name] + delta).to(given["x"].dtype)
    return references.experts(**given)


def _check_mixture(case: _Mixture, variant: Variant) -> Report:
    inputs = _draw_mixture(case, variant)
    factors = {name: "h.." for name in inputs if name.endswith(("_a", "_b"))}
    return check_parity(
        partial(_mix, variant.backend, case.native),
        _merged_reference,
        inputs,
        baseline=_merged_reference,  # no recurrence, so it serves in BF16 too
        axes=dict.fromkeys(("x", "weights", "output"), "t.") | factors,
        chunk=1,
        backward=not case.native,
        gradient_layouts=[case.layout],
    )


def _mixture_workload(variant: Variant) -> Workload:
    case = _Mixture(tokens=4000 if variant.device == "cuda" else 70, lora=True)
    return Workload(partial(_mix, variant.backend, False), _draw_mixture(case, variant))


def _mixture_variants(device: str, wanted: Sequence[str]) -> list[tuple[str, str]]:
    return each_backend(device, ["torch"]) + with_triton(device, wanted)


EXPERTS_GATE = Gate(
    "experts",
    _mixture_variants,
    parity=lambda variant: {
        name: partial(_check_mixture, case)
        for name, case in (_MIXTURES | {"lora-as-scored": _AS_SCORED}).items()
        # Scoring's products are the same loop on both back ends, and have no backward to launch.
        if not (case.native and variant.backend == "fused")
    },
    repeat=lambda _: {"lora": _mixture_workload},
    triton={"fused": FUSED_EVIDENCE["experts"]},
)
