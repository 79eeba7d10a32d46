"""Pin Triton's launch configs, and count the kernels that it really launches."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from attrs import define, field

from harness.errors import NotRun
from harness.kernels.launch import tf32
from harness.kernels.patching import replaced

_PREFERRED_WARPS = 4


@define
class Launches:
    counts: Counter[str] = field(factory=Counter)
    """By the name of the Triton kernel."""
    configs: dict[str, set[str]] = field(factory=lambda: defaultdict(set))
    """The launch configs of the kernels that would have been autotuned, each with its precision."""

    def add(self, other: "Launches") -> None:
        self.counts += other.counts
        for name, configs in other.configs.items():
            self.configs[name] |= configs

    def matching(self, part_of_name: str) -> int:
        return sum(count for name, count in self.counts.items() if part_of_name in name)

    def sorted_configs(self) -> dict[str, list[str]]:
        return {name: sorted(configs) for name, configs in sorted(self.configs.items())}


_open: list[Launches] = []
_plans: list[Mapping[str, str]] = [{}]
_described: dict[int, tuple[Any, str]] = {}


@contextmanager
def pinned_launches() -> Iterator[Launches]:
    """Inside, no launch config is chosen by timing: the config changes the bits. It nests."""
    with ExitStack() as stack:
        if not _open:
            stack.enter_context(_patched_triton())
        _open.append(Launches())
        stack.callback(_open.pop)
        yield _open[-1]


@contextmanager
def planned(configs: Mapping[str, str]) -> Iterator[None]:
    """Inside, a pinned kernel that is named takes that config, and not the fixed rule's."""
    _plans.append(configs)
    try:
        yield
    finally:
        _plans.pop()


@contextmanager
def refusing_other_kernels() -> Iterator[None]:
    """Inside, a Triton kernel that is not one of ours is an error."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def guarded(launch: Any) -> Any:
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            function = getattr(kernel, "base_fn", kernel.fn)
            if not function.__module__.startswith("harness."):
                raise NotRun(
                    f"the model launched the Triton kernel {function.__name__}, which no gate has "
                    "checked; here it may run on PyTorch's own operators alone"
                )
            return launch(kernel, *args, **kwargs)

        return run

    with ExitStack() as stack:
        for launcher in (Autotuner, JITFunction, InterpretedFunction):
            stack.enter_context(replaced(launcher, run=guarded(launcher.run)))
        yield


def allowed_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that the kernel's authors allow for these arguments."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    try:
        return tuner.prune_configs(kwargs)
    finally:
        tuner.nargs = None


def launch_with(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if config.pre_hook is not None:
        config.pre_hook(
            dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs()
        )
    if tuner.base_fn.__name__ == tf32.KERNEL and _precision((*args, *kwargs.values())) == "bf16":
        kwargs = kwargs | tf32.launch_options()
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def describe_config(config: Any) -> str:
    """Remembered, since every launch asks it of every candidate."""
    if id(config) not in _described:
        settings = config.kwargs | {"warps": config.num_warps, "stages": config.num_stages}
        if config.maxnreg:
            settings["registers"] = config.maxnreg
        text = " ".join(f"{name}={value}" for name, value in settings.items())
        _described[id(config)] = (config, text)  # held, so that its id stays its own
    return _described[id(config)][1]


@contextmanager
def _patched_triton() -> Iterator[None]:
    from triton import knobs
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def run_pinned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        return _run_first_that_fits(tuner, args, kwargs, unfit)

    unfit: set[tuple[Any, ...]] = set()
    launcher = InterpretedFunction if knobs.runtime.interpret else JITFunction
    launch = launcher.run

    def run_counted(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        result = launch(kernel, *args, **kwargs)
        for launches in _open:
            launches.counts[kernel.fn.__name__] += 1
        return result

    with replaced(Autotuner, run=run_pinned), replaced(launcher, run=run_counted):
        yield


def _run_first_that_fits(
    tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], unfit: set[tuple[Any, ...]]
) -> Any:
    from triton.runtime.errors import OutOfResources

    name, arguments = tuner.base_fn.__name__, (*args, *kwargs.values())
    candidates, wanted = allowed_configs(tuner, args, kwargs), _plans[-1].get(name)
    if wanted is not None:
        candidates = [config for config in candidates if describe_config(config) == wanted]
    for config in _in_fixed_order(candidates):
        if unfit and _compile_key(tuner, config, arguments) in unfit:
            continue
        try:
            result = launch_with(tuner, config, args, kwargs)
        except OutOfResources:
            unfit.add(_compile_key(tuner, config, arguments))
            continue
        used = f"{describe_config(config)} {_precision(arguments)}"
        for launches in _open:
            launches.configs[name].add(used)
        return result
    if wanted is not None:
        raise NotRun(
            f"the kernel plan gives {name} the config {wanted}, which it cannot take at these "
            "shapes: run `harness tune` for this model"
        )
    raise NotRun(f"none of the launch configs of {name} fits this GPU")


def _in_fixed_order(configs: list[Any]) -> list[Any]:
    from triton import knobs

    if knobs.runtime.interpret:
        # The lists run from small tiles to large, and the interpreter pays by the tile.
        return configs[::-1]
    # Four warps fill one of Hopper's matrix units; fewer compile slowly, and spill registers.
    return sorted(configs, key=lambda config: abs(config.num_warps - _PREFERRED_WARPS))


def _compile_key(tuner: Any, config: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Whatever could decide whether a config fits, so that the choice has no history."""

    def trait(argument: Any) -> Any:
        if hasattr(argument, "data_ptr"):
            return argument.dtype, argument.data_ptr() % 16
        return argument if isinstance(argument, int | float | str | None) else type(argument)

    return tuner, id(config), *map(trait, arguments)


def _precision(arguments: tuple[Any, ...]) -> str:
    """A config that was gated in FP32 is another program in BF16."""
    is_narrow = any(getattr(argument, "dtype", None) is torch.bfloat16 for argument in arguments)
    return "bf16" if is_narrow else "fp32"
