"""Find a kernel in the installed fla, or say why it cannot run."""

import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from harness.errors import NotRun
from harness.identity.packages import package_version
from harness.kernels.launch.interpreter import prepare_interpreter


def require_triton(device: str) -> None:
    """Make Triton ready for this device: compiled on CUDA, interpreted on a CPU."""
    _require_installed("triton")
    if device == "cpu":
        prepare_interpreter()
    elif import_module("triton").knobs.runtime.interpret:
        raise NotRun("TRITON_INTERPRET is set, so nothing would be compiled for the GPU")


def fla_function(name: str, *modules: str, device: str) -> Callable[..., Any]:
    """From the first of the modules that the installed fla has."""
    require_triton(device)
    _require_installed("fla")
    version = package_version("fla")
    for module in modules:
        try:
            with warnings.catch_warnings(action="ignore"):  # it warns of every CPU
                return getattr(import_module(module), name)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "")
            if not absent and getattr(error, "name", None) != name:
                raise NotRun(f"fla {version} cannot be imported here: {error!r}") from error
    raise NotRun(f"fla {version} has no {name}")


def _require_installed(package: str) -> None:
    if find_spec(package) is None:
        raise NotRun(
            f"{package} is not installed; to gate the PyTorch path alone, set "
            "`kernels.backends: [torch]` (for `harness check`, pass `--backend torch`)"
        )
