"""Weights in bitsandbytes' NF4: four bits a value, and a scale for each block of values.

The weight that these stand for is `code[value] · scale`, rounded to BF16 in every precision.
"""

import functools
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from harness.errors import UsageError, require_extra
from harness.kernels.lazy import Source, dense, held_bytes, lazy

BACKEND = {"nf4": "bitsandbytes"}
BLOCK = 64
_BLOCKS_AT_ONCE = 1 << 18


@frozen(eq=False)
class NF4(Source):
    packed: Tensor
    """(blocks, bytes of a block). The earlier of two values is a byte's high half."""
    scales: Tensor
    """(blocks,). Those of BF16 weights are held in BF16, which is exact."""
    dtype = torch.bfloat16

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.packed.device

    @property
    def count(self) -> int:  # type: ignore[override]
        return 2 * self.packed.numel()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return held_bytes(self.packed) + held_bytes(self.scales)

    def read(self, start: int, stop: int) -> Tensor:
        if stop - start == self.count:
            return _dequantize(dense(self.packed), dense(self.scales))
        block = 2 * self.packed.shape[1]
        blocks = slice(start // block, -(-stop // block))
        values = _dequantize(dense(self.packed)[blocks], dense(self.scales)[blocks])
        return values[start % block :][: stop - start]

    def to(self, device: torch.device) -> "NF4":
        return NF4(self.packed.to(device), self.scales.to(device))

    def join(self, parts: Sequence[Tensor], dim: int) -> Tensor | None:
        """As when a checkpoint has a tensor for each expert, and the model has one for them all."""
        sources = [getattr(part, "source", None) for part in parts]
        outer, width = parts[0].shape[:dim].numel(), self.packed.shape[1]
        own = [
            source
            for source, part in zip(sources, parts, strict=True)
            if isinstance(source, NF4) and source.packed.shape[1] == width
            if part.is_contiguous() and (part.numel(), part.dtype) == (source.count, self.dtype)
            if len(source.scales) % outer == 0
        ]
        if len(own) < len(parts):
            return None
        packed = torch.cat([each.packed.view(outer, -1, width) for each in own], 1)
        scales = torch.cat([each.scales.view(outer, -1) for each in own], 1)
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return lazy(NF4(packed.view(-1, width), scales.view(-1)), shape)


def is_nf4(tensor: object) -> bool:
    return isinstance(getattr(tensor, "source", None), NF4)


def has_nf4(model: torch.nn.Module) -> bool:
    return any(map(is_nf4, model.parameters()))


def quantize(weight: Tensor, device: torch.device | str | None = None) -> NF4:
    """Of whole blocks of BF16 values, a part at a time. Any device gives the same weight.

    No ratio of two BF16 values is within nine FP32 steps of the midpoint between two codes.
    """
    blocks = weight.reshape(-1, BLOCK)
    options: dict[str, Any] = {"device": device or weight.device}
    packed = torch.empty(len(blocks), BLOCK // 2, dtype=torch.uint8, **options)
    scales = torch.empty(len(blocks), dtype=weight.dtype, **options)
    for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
        part = slice(first, first + _BLOCKS_AT_ONCE)
        values = dense(blocks[part]).to(packed.device)
        if not values.isfinite().all():
            raise UsageError("a weight of the base is not finite, so it cannot be quantised")
        codes, state = bitsandbytes().functional.quantize_4bit(
            values, blocksize=BLOCK, quant_type="nf4"
        )
        packed[part], scales[part] = codes.view(-1, BLOCK // 2), state.absmax
    return NF4(packed, scales)


def from_quant_state(name: str, packed: Tensor, state: Any) -> Tensor:
    """A weight that bitsandbytes quantised. Scales that it quantised in turn are decoded."""
    functional = bitsandbytes().functional
    codes = functional.get_4bit_type("nf4", "cpu")
    if state.quant_type != "nf4" or not state.code.cpu().equal(codes):
        raise UsageError(f"{name} is quantised with other codes than NF4's")
    blocks, left = divmod(state.shape.numel(), state.blocksize)
    if left or (blocks, 2 * packed.numel()) != (state.absmax.numel(), state.shape.numel()):
        raise UsageError(f"{name} is not in whole blocks of {state.blocksize}, each with a scale")
    scales = state.absmax
    if state.nested:
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    return lazy(NF4(packed.view(blocks, -1), scales.float()), state.shape)


@functools.cache
def bitsandbytes() -> Any:
    """On some CPUs it would fetch a kernel from the hub as it is imported, or warn of that."""
    require_extra("qlora", ["bitsandbytes"])
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    loaded = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": loaded} if loaded else {})


def _dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    if not len(packed):
        return packed.new_empty(0, dtype=torch.bfloat16)
    bitsandbytes()
    shape = (len(packed), 2 * packed.shape[1])
    return torch.ops.bitsandbytes.dequantize_4bit.default(
        packed, scales.float(), shape[1], "nf4", shape, torch.bfloat16
    ).view(-1)
