"""The `torch` back ends of `gdn` and `conv` are transformers' own, in its code for Qwen3.5."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from harness.errors import NotRun
from harness.identity.packages import package_version


def qwen_module() -> Any:
    silence_cpu_warning()
    return import_module("transformers.models.qwen3_5.modeling_qwen3_5")


def hide_fla() -> None:
    """Load the model's code without fla, for a process that runs it only on bound kernels.

    transformers would spend seconds on importing fla. A back end that needs it still finds it.
    """
    if "fla" in sys.modules:
        return
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        qwen_module()
    finally:
        del sys.modules["fla"]


def silence_cpu_warning() -> None:
    """Loading the model imports fla, which warns of every CPU though nothing uses it there."""
    warnings.filterwarnings("ignore", message="Triton is not supported on current platform")


@functools.cache
def transformers_torch_path(name: str) -> Callable[..., Any]:
    """The PyTorch function itself; its wrapper would pick a package, or fall back in silence."""
    function = getattr(qwen_module(), name)
    # With the `kernels` package installed, the wrapper is itself wrapped in a module.
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function.__globals__ is not vars(qwen_module()):
        version = package_version("transformers")
        raise NotRun(f"cannot reach the PyTorch path of {name} in transformers {version}")
    return function
