"""`out = x·Wᵀ + scale·(x·Aᵀ)·Bᵀ + bias`, summed in FP32 and rounded once, to the type of `out`.

This is the back end composed of PyTorch calls; `delta_fused` has the Triton one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from harness.kernels.portable.mode import is_portable

# The most of a weight that is ever held in FP32: 4 MiB, which also stays in a CPU's cache.
BLOCK_ELEMENTS = 1 << 20


@frozen(eq=False)
class Factors:
    a: Tensor
    """(rank, inputs), in FP32."""
    b: Tensor
    """(outputs, rank), in FP32."""
    scale: float


def composed(
    x: Tensor, weight: Tensor, factors: Factors | None, bias: Tensor | None, out: Tensor
) -> Tensor:
    """`x` is (rows, inputs) and `weight` is (outputs, inputs), with any strides."""
    with full_fp32(x.device):
        wide = x.float()
        low_rank = None if factors is None else wide @ factors.a.T * factors.scale
        for columns, total in _base_products(x, wide, weight):
            if factors is not None and low_rank is not None:
                total += low_rank @ factors.b[columns].T
            if bias is not None:
                total += bias[columns]
            out[:, columns] = total
    return out


def _base_products(x: Tensor, wide: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    if x.is_cuda and x.dtype == weight.dtype == torch.bfloat16 and not is_portable():
        yield slice(None), torch.mm(x, weight.T, out_dtype=torch.float32)
        return
    height = max(1, BLOCK_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), height):
        block = slice(start, start + height)
        yield block, wide @ weight[block].float().T


@contextmanager
def full_fp32(device: torch.device) -> Iterator[None]:
    """Autocast, TF32 and their like would round the factors without a word."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    setting = backend.matmul.fp32_precision
    lowered = setting not in ("none", "ieee")
    if lowered:
        backend.matmul.fp32_precision = "ieee"
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        if lowered:
            backend.matmul.fp32_precision = setting
