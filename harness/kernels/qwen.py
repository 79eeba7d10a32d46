"""Qwen3.5 as transformers ships it."""

import functools
import inspect
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from harness.errors import NotRun
from harness.identity.packages import package_version


def qwen_module() -> Any:
    with warnings.catch_warnings(action="ignore"):  # it imports fla
        return import_module("transformers.models.qwen3_5.modeling_qwen3_5")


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
