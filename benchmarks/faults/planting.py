"""Ways to make a healthy function misbehave."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from attrs import field, frozen
from torch import Tensor

from harness.training.config import GatedTraining

Function = Callable[..., Any]
Change = Callable[[Tensor], Tensor]
Misbehaviour = Callable[..., Any]
"""Called with the healthy function, then with the arguments that were meant for it."""


@frozen
class Site:
    """A function to replace, and the gates that stand over it."""

    module: str
    function: str
    kernel: str
    backend: str
    positional: tuple[str, ...] = ()
    training: GatedTraining = field(factory=GatedTraining)
    preset: str | None = None
    """Of the model that the gates run, with `+generic` for that family. By default, Qwen3.5."""
    cases: str = "*"
    """A pattern for the names of the cases that reach the function."""


@frozen
class Fault:
    kind: str
    name: str
    site: Site
    misbehave: Misbehaviour

    def planted(self) -> AbstractContextManager[Any]:
        owner, _, name = self.site.function.rpartition(".")
        module = import_module(self.site.module)
        holder = getattr(module, owner) if owner else module
        healthy = getattr(holder, name)

        def faulty(*args: Any, **kwargs: Any) -> Any:
            named = dict(zip(self.site.positional, args, strict=False))
            return self.misbehave(healthy, *args[len(named) :], **named, **kwargs)

        return patch.object(holder, name, faulty)


def with_gradient(tensor: Tensor, change: Change) -> Tensor:
    """The same values, whose gradient is changed on its way back."""
    alias = tensor.view_as(tensor)
    if alias.requires_grad:
        alias.register_hook(change)
    return alias


def wrong_input(name: str, change: Change) -> Misbehaviour:
    def misbehave(healthy: Function, **arguments: Any) -> Any:
        if arguments.get(name) is not None:
            arguments[name] = change(arguments[name])
        return healthy(**arguments)

    return misbehave


def wrong_gradient(name: str, change: Change) -> Misbehaviour:
    return wrong_input(name, lambda tensor: with_gradient(tensor, change))


def wrong_output(change: Change) -> Misbehaviour:
    def misbehave(healthy: Function, **arguments: Any) -> Any:
        result = healthy(**arguments)
        return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)

    return misbehave


def with_options(**wrong: Any) -> Misbehaviour:
    return lambda healthy, *arguments, **options: healthy(*arguments, **options | wrong)


def groups_by_remainder(axis: int, heads_of: str, heads_axis: int, *names: str) -> Misbehaviour:
    """Head h reads group `h % groups`, where it should read `h // (heads / groups)`."""

    def misbehave(healthy: Function, **arguments: Any) -> Any:
        heads = torch.arange(arguments[heads_of].shape[heads_axis])
        for name in names:
            tensor = arguments[name]
            arguments[name] = tensor.index_select(axis, heads % tensor.shape[axis])
        return healthy(**arguments)

    return misbehave


def scaled(factor: float, axis: int | None = None, index: int = 0) -> Change:
    """All of a tensor, or one index of one axis where the tensor reaches that far."""

    def change(tensor: Tensor) -> Tensor:
        if axis is None:
            return tensor * factor
        factors = torch.ones_like(tensor)
        if index < tensor.shape[axis]:
            factors.select(axis, index).fill_(factor)
        return tensor * factors

    return change


def read_as_contiguous(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape).stride()).clone()


def rounded(dtype: torch.dtype) -> Change:
    """The values lose precision, and the gradient passes as if they had not."""
    return lambda tensor: tensor + (tensor.to(dtype).to(tensor.dtype) - tensor).detach()


def one_ulp_up(choose: Callable[[], int]) -> Change:
    def change(tensor: Tensor) -> Tensor:
        flat = tensor.flatten().clone()
        index = choose() % len(flat)
        flat[index] = flat[index].nextafter(flat.new_tensor(torch.inf))
        return flat.view_as(tensor)

    return change
