"""The delta layer's product, composed of PyTorch calls and fused in Triton. It has no backward."""

from collections.abc import Sequence
from functools import partial

import torch
from attrs import frozen
from torch import Tensor

from harness.gates.engine.execution import Layout, Workload, fresh_memory_as_nan, relayout
from harness.gates.engine.gate import Gate, ParityCases, RepeatCases, Variant, fused_product
from harness.gates.engine.report import Figure, Report, fault
from harness.gates.parity import tiling, worst_tile
from harness.kernels.ops import delta_fused
from harness.kernels.ops.delta import Factors, composed
from harness.kernels.portable import PORTABLE
from harness.kernels.portable.mode import portable_arithmetic

# A BF16 gate's usual bound would pass an early rounding, which is the one fault that matters
# here. That shows as 2e-3 in the FP32 sum, and as a quarter of the outputs wrongly rounded.
SUM_BOUND = {"torch": 1e-5, "fused": 2e-5, PORTABLE: 1e-5}
MISROUNDED_BOUND = 0.01
_SCALE = 1.7
# Under this many outputs, one wrong rounding by chance would be a large share.
_COUNTABLE = 2000


@frozen
class _Case:
    rows: int
    outputs: int
    inputs: int
    rank: int
    bias: bool = False
    layout: Layout = "dense"
    tiling: str | None = None


def _cases(variant: Variant) -> dict[str, _Case]:
    cases = {
        "one-token": _Case(1, 200, 520, 8),
        "narrow": _Case(70, 3, 96, 1, bias=True),
        "transposed": _Case(37, 131, 77, 5, bias=True, layout="transposed"),
        "non-contiguous": _Case(20, 136, 72, 16, layout="sliced"),
    }
    is_fused = variant.backend == "fused"
    for name in delta_fused.tilings_for(torch.device(variant.device)) if is_fused else [None]:
        rows, outputs = (20, 104) if name == "few" else (150, 264)
        cases[f"{name or 'torch'}-past-tile"] = _Case(rows, outputs, 328, 40, True, tiling=name)
        if is_fused:  # up to 16, the rank is packed in smaller blocks
            cases[f"{name}-low-rank"] = _Case(rows, outputs, 136, 12, tiling=name)
        cases[f"{name or 'torch'}-no-delta"] = _Case(rows, outputs, 136, 0, tiling=name)
    if variant.device == "cuda":
        cases["large"] = _Case(4100, 4096, 1024, 32)
        cases["large-transposed"] = _Case(2100, 4099, 1001, 32, True, layout="transposed")
    return cases


def _draw(case: _Case, variant: Variant) -> dict[str, Tensor]:
    """The delta is about half the size of the base product, so that neither hides the other."""

    def stored(*shape: int, deviation: float = 1.0) -> Tensor:
        values = (torch.randn(shape) * deviation).bfloat16()
        return relayout(variant.put(values), case.layout)

    unit = case.inputs**-0.5
    inputs = {
        "x": stored(case.rows, case.inputs),
        "weight": stored(case.outputs, case.inputs, deviation=unit),
    }
    if case.bias:
        inputs["bias"] = stored(case.outputs)
    if case.rank:
        inputs["a"] = variant.put(torch.randn(case.rank, case.inputs) * unit, wide=True)
        b = torch.randn(case.outputs, case.rank) * 0.3 * case.rank**-0.5
        inputs["b"] = variant.put(b, wide=True)
    return inputs


def _run(case: _Case, backend: str, **given: Tensor) -> dict[str, Tensor]:
    x, weight, bias = given["x"], given["weight"], given.get("bias")
    factors = Factors(given["a"], given["b"], _SCALE) if case.rank else None
    kernel = partial(delta_fused.fused, tiling=case.tiling) if backend == "fused" else composed
    if factors and backend == "fused":
        a, b = delta_fused.pack(factors, x.dtype)
        factors = Factors(a, b, _SCALE)
    types = {"sum": torch.float32} | ({"rounded": x.dtype} if x.dtype != torch.float32 else {})
    outs = {name: x.new_empty(case.rows, case.outputs, dtype=kind) for name, kind in types.items()}
    with portable_arithmetic(enabled=backend == PORTABLE):
        return {name: kernel(x, weight, factors, bias, out) for name, out in outs.items()}


def _reference(given: dict[str, Tensor]) -> Tensor:
    exact = {name: tensor.double() for name, tensor in given.items()}
    weight = exact["weight"] + (_SCALE * exact["b"] @ exact["a"] if "a" in exact else 0)
    return exact["x"] @ weight.T + exact.get("bias", 0)


def _check(case: _Case, variant: Variant) -> Report:
    inputs = _draw(case, variant)
    expected = _reference(inputs)
    with fresh_memory_as_nan():
        found = _run(case, variant.backend, **inputs)
    scale = float(expected.square().mean().sqrt())
    error, where = worst_tile(found["sum"], expected, tiling(expected.shape, "tc", 16), scale)
    figures = [Figure("sum", "relative error", error, SUM_BOUND[variant.backend], where)]
    rounded = found.get("rounded", found["sum"].bfloat16())
    if not torch.equal(rounded, found["sum"].bfloat16()):
        figures.append(fault("rounded", "the BF16 output is not the FP32 sum, rounded once"))
    if expected.numel() >= _COUNTABLE:
        share = float((rounded != expected.bfloat16()).double().mean())
        figures.append(Figure("rounded", "share wrongly rounded", share, MISROUNDED_BOUND))
    return Report(figures).required()


def _workload(case: _Case, variant: Variant) -> Workload:
    return Workload(partial(_run, case, variant.backend), _draw(case, variant), backward=False)


def _parity(variant: Variant) -> ParityCases:
    return {name: partial(_check, case) for name, case in _cases(variant).items()}


def _repeat(variant: Variant) -> RepeatCases:
    cases = _cases(variant).items()
    return {n: partial(_workload, case) for n, case in cases if n.endswith(("past-tile", "large"))}


def _variants(device: str, backends: Sequence[str]) -> list[tuple[str, str]]:
    return [
        (PORTABLE if PORTABLE in backends else "torch", "bf16"),
        *fused_product(device, backends),
    ]


GATE = Gate("delta", _variants, _parity, _repeat, triton={"fused": ("delta_product",)})
