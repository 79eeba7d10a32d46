"""Run a function forward and backward, and collect every tensor that it gives."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from attrs import frozen
from torch import Tensor

from harness.errors import UsageError
from harness.kernels.portable.mode import is_portable

Function = Callable[..., Any]
Inputs = Mapping[str, Any]
Tensors = dict[str, Tensor | None]
"""Outputs by name, then `dNAME` for each input's gradient: None where none arrived."""

Layout = Literal["dense", "sliced", "transposed"]


@frozen
class Workload:
    """A function to run on these inputs, with the names of its outputs."""

    function: Function
    inputs: Inputs
    outputs: tuple[str, ...] = ()
    backward: bool = True


def run_function(
    work: Workload, layout: Layout = "dense", dtype: torch.dtype | None = None
) -> Tensors:
    """The function gets copies of the inputs, in `dtype` if one is given, and seeded gradients."""
    arguments = {name: _copy(value, dtype) for name, value in work.inputs.items()}
    wanted = differentiated(work.inputs) if work.backward else []
    leaves = {name: arguments[name].requires_grad_() for name in wanted}
    with torch.enable_grad():
        outputs = _name_outputs(work.function(**arguments), work.outputs)
    tensors: Tensors = {name: output.detach() for name, output in outputs.items()}
    if clash := [name for name in leaves if f"d{name}" in tensors]:
        raise UsageError(f"an output is named d{clash[0]}, as the gradient of {clash[0]} is")
    live = {name: output for name, output in outputs.items() if output.requires_grad}
    gradients: tuple[Tensor | None, ...] = (None,) * len(leaves)
    if leaves and live:
        incoming = [
            relayout(_incoming_gradient(output, list(outputs).index(name)), layout)
            for name, output in live.items()
        ]
        gradients = torch.autograd.grad(
            list(live.values()), list(leaves.values()), incoming, allow_unused=True
        )
    return tensors | {f"d{name}": value for name, value in zip(leaves, gradients, strict=True)}


def differentiated(inputs: Inputs) -> list[str]:
    """The inputs that ask for a gradient; if none does, all the floating-point ones."""
    floats = floating(inputs)
    return [name for name, value in floats.items() if value.requires_grad] or list(floats)


def floating(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }


def relayout(tensor: Tensor, layout: Layout) -> Tensor:
    """The same values with other strides. The gaps of a sliced tensor hold NaN."""
    if layout == "dense" or tensor.ndim == 0:
        return tensor
    if layout == "transposed" and tensor.ndim > 1:
        return tensor.mT.contiguous().mT
    gap = torch.full_like(tensor, torch.nan)
    if tensor.ndim == 1:
        return torch.stack([gap, tensor], dim=1)[:, 1]
    return torch.cat([gap, tensor], dim=-1)[..., tensor.shape[-1] :]


@contextmanager
def fresh_memory_as_nan() -> Iterator[None]:
    """torch fills what `empty` returns with NaN only in its deterministic mode."""
    settings: Any = torch.utils.deterministic
    mode, filling = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode or "warn")
    settings.fill_uninitialized_memory = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = filling


def _copy(value: Any, dtype: torch.dtype | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    if dtype is not None and value.is_floating_point():
        return value.to(dtype, memory_format=torch.contiguous_format, copy=True)
    # `clone` would close the gaps, and with them the test of strides.
    storage = value.untyped_storage().clone()
    return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())


def _name_outputs(result: Any, names: tuple[str, ...]) -> dict[str, Tensor]:
    if not isinstance(result, Mapping):
        several = isinstance(result, tuple | list)
        values = result if several else [result]
        default = [f"output{index}" for index in range(len(values))] if several else ["output"]
        result = dict(zip([*names, *default[len(names) :]], values, strict=False))
    outputs = {name: value for name, value in result.items() if value is not None}
    for name, value in outputs.items():
        if not isinstance(value, Tensor) or value.is_complex():
            raise UsageError(f"{name} is a {type(value).__name__}; a gate compares real tensors")
    return outputs


def _incoming_gradient(output: Tensor, seed: int) -> Tensor:
    return _drawn_gradient(output.shape, seed, is_portable()).to(output, copy=True)


@functools.lru_cache(maxsize=4)  # a case runs several times, and a large one draws for seconds
def _drawn_gradient(shape: torch.Size, seed: int, _portably: bool) -> Tensor:
    # Values that BF16 holds exactly, so that every precision gets the same ones. The seed is far
    # from those that people draw inputs with: a gradient equal to an input hides mistakes.
    generator = torch.Generator().manual_seed(0x9E3779B9 + seed)
    return torch.randn(shape, generator=generator).bfloat16()
