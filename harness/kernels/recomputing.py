"""Recomputing under a memory budget: of a layer's cheap parts, and with no mark in a receipt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

_for_a_budget = ContextVar("for_a_budget", default=False)
_selective = ContextVar("selective", default=False)


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Keep the arguments alone, and call the function again for the backward."""
    return checkpoint(
        function,
        *args,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _switched_on(_for_a_budget)),
        **kwargs,
    )


def is_recomputing_for_a_budget() -> bool:
    return _for_a_budget.get()


def selectively(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it with each `cheap_part` in it recomputed."""
    with _switched_on(_selective):
        return function(*args, **kwargs)


def cheap_part(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """It may end in a linear layer: recomputing stops once it has that layer's input."""
    return recomputed(function, *inputs) if _selective.get() else function(*inputs)


@contextmanager
def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    before = switch.set(True)
    try:
        yield
    finally:
        switch.reset(before)
