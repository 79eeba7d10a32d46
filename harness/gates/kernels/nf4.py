"""Quantising to NF4, dequantising, and the products with such a weight, against float64."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from harness.gates.engine.execution import Workload
from harness.gates.engine.gate import Gate, ParityCases, Variant
from harness.gates.engine.report import Report
from harness.gates.parity import check_parity
from harness.gates.repeat import bit_difference
from harness.kernels import nf4, references
from harness.kernels.lazy import dense, lazy

_REFERENCE = "the reference"


def _shapes(variant: Variant) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        "one-block": (1, 64),
        "blocks-across-rows": (72, 88),
        "experts": (3, 40, 72),
    }
    return shapes | ({"large": (4160, 4096)} if variant.device == "cuda" else {})


def _draw(shape: tuple[int, ...], variant: Variant) -> Tensor:
    """Each block has a size of its own, so that a neighbour's scale shows. The second is zero."""
    blocks = torch.randn(shape).view(-1, nf4.BLOCK)
    blocks *= (2 * torch.rand(len(blocks), 1)).exp() * shape[-1] ** -0.5
    blocks[1:2] = 0
    return blocks.view(shape).to(variant.device, torch.bfloat16)


def _check_values(shape: tuple[int, ...], variant: Variant) -> Report:
    weight = _draw(shape, variant)
    made = nf4.quantize(weight)
    packed, scales = references.quantize_nf4(weight, nf4.BLOCK)
    # As in a checkpoint: scales that BF16 cannot hold, in blocks of another length.
    halves = packed.view(2 * len(packed), -1)
    other = nf4.NF4(halves, torch.rand(len(halves)).to(variant.device))
    pairs = {"scales": (scales, made.scales.double())}
    pairs["codes"] = (packed[scales > 0], made.packed[scales > 0])  # any code serves for zeros
    for name, source in {"weight": made, "weight with FP32 scales": other}.items():
        expected = references.dequantize_nf4(source.packed, source.scales).view(shape)
        found = lazy(source, shape).to(variant.dtype)
        pairs[name] = (expected, dense(found).double())
        pairs[f"last row of {name}"] = (expected[-1], dense(found[-1]).double())
    return Report(
        bit_difference(name, found.cpu(), expected.cpu(), _REFERENCE)
        for name, (expected, found) in pairs.items()
    ).required()


def _product(shape: tuple[int, ...], variant: Variant) -> tuple[Workload, Tensor]:
    """With the weight in float64. Of a stack of experts it is the last one's."""
    source = nf4.quantize(_draw(shape, variant))
    weight = lazy(source, shape).to(variant.dtype).view(-1, *shape[-2:])[-1]
    exact = references.dequantize_nf4(source.packed, source.scales).view(-1, *shape[-2:])[-1]
    x = variant.put(torch.randn(2, 35, shape[-1])).requires_grad_()
    return Workload(lambda x: linear(x, weight), {"x": x}), exact


def _check_product(shape: tuple[int, ...], variant: Variant) -> Report:
    work, exact = _product(shape, variant)
    axes = {"x": "btc", "output": "btc"}
    return check_parity(work.function, lambda x: x @ exact.to(x).T, work.inputs, axes=axes)


def _parity(variant: Variant) -> ParityCases:
    return {
        f"{kind}-{name}": partial(check, shape)
        for kind, check in {"values": _check_values, "product": _check_product}.items()
        for name, shape in _shapes(variant).items()
    }


GATE = Gate(
    "nf4",
    variants=lambda *_: [(nf4.BACKEND["nf4"], precision) for precision in ("fp32", "bf16")],
    parity=_parity,
    repeat=lambda _: {"product": lambda variant: _product((72, 88), variant)[0]},
)
