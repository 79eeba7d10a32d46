"""A checkpoint's matrices as lazy tensors, so that loading reads only what it is asked for."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from harness.errors import UsageError, one_line
from harness.identity.files import open_regular
from harness.identity.weights import StoredTensor
from harness.kernels.lazy import Source, lazy, source_of
from harness.kernels.nf4 import bitsandbytes, from_quant_state
from harness.models.quantization import BESIDE_A_WEIGHT, model_tensors, quant_states

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Span(NamedTuple):
    stored: StoredTensor
    dtype: torch.dtype
    start: int
    stop: int


class OnDisk(Source):
    """Spans of stored tensors, end to end. Floats are read as BF16."""

    device, nbytes = torch.device("cpu"), 0

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._starts = list(accumulate((span.stop - span.start for span in spans), initial=0))
        self.count = self._starts[-1]
        self.dtype = torch.bfloat16 if spans[0].dtype.is_floating_point else spans[0].dtype

    def read(self, start: int, stop: int) -> Tensor:
        values, done = torch.empty(stop - start, dtype=self.dtype), 0
        for span in self._within(start, stop):
            _read_into(values[done : (done := done + span.stop - span.start)], span)
        return values

    def join(self, parts: Sequence[Tensor], dim: int) -> Tensor | None:
        """transformers stacks the experts of a layer, and joins their first two matrices."""
        sources = [own for part in parts if isinstance(own := source_of(part), OnDisk)]
        is_plain = all(part.is_contiguous() and part.dtype == self.dtype for part in parts)
        if len(sources) < len(parts) or not is_plain or dim == parts[0].ndim - 1:
            return None
        spans = []
        for index in range(parts[0].shape[:dim].numel()):
            for part, source in zip(parts, sources, strict=True):
                size = part.shape[dim:].numel()
                start = int(part.storage_offset()) + index * size
                spans += source._within(start, start + size)
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return lazy(OnDisk(spans), shape)

    def _within(self, start: int, stop: int) -> list[Span]:
        found = []
        for index in range(bisect_right(self._starts, start) - 1, len(self._spans)):
            span, first = self._spans[index], self._starts[index]
            if first >= stop:
                break
            begin, end = span.start + max(start - first, 0), span.start + stop - first
            found.append(span._replace(start=begin, stop=min(end, span.stop)))
        return found


def lazy_state(stored: Mapping[str, StoredTensor], *, round_to_bf16: bool) -> dict[str, Tensor]:
    """The checkpoint's state dict. A quantised weight has the shape and type that it stands for."""
    quantized = quant_states(stored)
    state = {}
    for key, held in model_tensors(stored).items():
        is_narrow = held.dtype == "BF16" or (round_to_bf16 and held.dtype in _FLOATS)
        if key in quantized:
            state[key] = _quantized(key, quantized[key], stored)
        elif is_narrow and len(held.shape) > 1 and held.size:
            dtype = _FLOATS[held.dtype]
            span = Span(held, dtype, 0, held.size // dtype.itemsize)
            state[key] = lazy(OnDisk([span]), held.shape)
        else:
            state[key] = _read_whole(key, held)
    return state


def _quantized(key: str, settings: str, stored: Mapping[str, StoredTensor]) -> Tensor:
    names = (settings, *(f"{key}.{part}" for part in BESIDE_A_WEIGHT))
    parts = {name: _read_whole(name, stored[name]) for name in names if name in stored}
    try:
        state = bitsandbytes().functional.QuantState.from_dict(parts, torch.device("cpu"))
    except (ValueError, KeyError, TypeError, AttributeError, AssertionError) as error:
        cause = f"{type(error).__name__}: {one_line(error):.100}"
        raise UsageError(f"the base does not say how {key} is quantised ({cause})") from error
    # bitsandbytes may store the bytes under a wider type, for FSDP's sake.
    packed = OnDisk([Span(stored[key], torch.uint8, 0, stored[key].size)])
    return from_quant_state(key, lazy(packed, [packed.count]), state)


def _read_whole(key: str, held: StoredTensor) -> Tensor:
    with safe_open(held.path, "pt") as file:
        return file.get_tensor(key).clone()


def _read_into(target: Tensor, span: Span) -> None:
    """Not through a memory map, whose pages would count as this process's for as long as it ran."""
    raw = target if target.dtype == span.dtype else torch.empty_like(target, dtype=span.dtype)
    left, end = raw.view(torch.uint8).numpy().data, span.stored.offset + span.stop * raw.itemsize
    with open_regular(span.stored.path) as stream:
        while left:  # one call reads 2 GB at most
            if not (count := os.preadv(stream.fileno(), [left], end - len(left))):
                raise UsageError(f"{span.stored.path} was cut short while it was read")
            left = left[count:]
    if raw is not target:
        target.copy_(raw)
