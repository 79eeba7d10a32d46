"""Kernels, their references, and the only code that reaches into Triton and fla."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name == "mamba3":
        return import_module("harness.kernels.mamba3")
    raise AttributeError(f"module 'harness.kernels' has no attribute {name!r}")
