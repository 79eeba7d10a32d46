"""Our own fused operators. Each `*_triton` module holds one operator's Triton kernels."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """A module of Triton kernels is loaded at its first launch, for Triton may be missing."""
    if name.endswith("_triton"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
