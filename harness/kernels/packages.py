"""Find a kernel in the installed fla or transformers, or say why it cannot run.

The `torch` back ends of `gdn` and `conv` are transformers' own, in its code for Qwen3.5.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from harness.errors import NotRun
from harness.identity.packages import package_version
from harness.kernels.hiding import hidden, import_transformers
from harness.kernels.launch.interpreter import prepare_interpreter
from harness.kernels.launch.launches import refusing_other_kernels
from harness.kernels.patching import replaced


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


def modeling(name: str) -> Any:
    """transformers' code for the models of this type."""
    silence_cpu_warning()
    return import_module(f"transformers.models.{name}.modeling_{name}")


def qwen_module() -> Any:
    return modeling("qwen3_5")


def hide_fla() -> None:
    """Load the model's code without fla, for a process that runs it only on bound kernels.

    transformers would spend seconds on importing fla. A back end that needs it still finds it.
    """
    if "fla" not in sys.modules:
        with hidden("fla"):
            import_transformers()
            qwen_module()


@contextmanager
def without_fla_models() -> Iterator[None]:
    """Once imported, fla puts models of its own under transformers' names, such as `mamba2`."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES

    added = CONFIG_MAPPING._extra_content
    taken = [name for name in CONFIG_MAPPING_NAMES if name in added]
    hidden = {name: added.pop(name) for name in taken if added[name].__module__.startswith("fla.")}
    try:
        yield
    finally:
        added.update(hidden)


def silence_cpu_warning() -> None:
    """Loading the model imports fla, which warns of every CPU though nothing uses it there."""
    warnings.filterwarnings("ignore", message="Triton is not supported on current platform")


@functools.cache
def transformers_torch_path(name: str) -> Callable[..., Any]:
    """Qwen3.5's PyTorch function itself."""
    found = getattr(qwen_module(), name)
    function = _behind_wrapper(found) or found  # it is bare inside `pytorch_alone`
    if inspect.isfunction(function) and function.__globals__ is vars(qwen_module()):
        return function
    version = package_version("transformers")
    raise NotRun(f"cannot reach the PyTorch path of {name} in transformers {version}")


@contextmanager
def pytorch_alone() -> Iterator[None]:
    """Inside, the models that are loaded call their PyTorch functions, whatever is installed."""
    with ExitStack() as stack:
        if "triton" in sys.modules:
            stack.enter_context(refusing_other_kernels())
        for name, module in list(sys.modules.items()):
            if name.startswith("transformers.models.") and ".modeling_" in name:
                found = {key: _behind_wrapper(value) for key, value in vars(module).items()}
                stack.enter_context(replaced(module, **{k: f for k, f in found.items() if f}))
        yield


def _behind_wrapper(wrapper: Any) -> Callable[..., Any] | None:
    """The wrapper would pick a package, or fall back in silence."""
    # With the `kernels` package installed, the wrapper is itself wrapped in a module.
    if isinstance(wrapper, torch.nn.Module):
        wrapper = inspect.getclosurevars(type(wrapper).forward).nonlocals.get("func")
    if not (inspect.isfunction(wrapper) and "implementation" in wrapper.__code__.co_freevars):
        return None
    return inspect.unwrap(wrapper)
