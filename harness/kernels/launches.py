"""Pin Triton's launch configs, and count the kernels that it really launches."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from attrs import define, field

from harness.errors import NotRun

_PREFERRED_WARPS = 4


@define
class Launches:
    counts: Counter[str] = field(factory=Counter)
    """By the name of the Triton kernel."""
    configs: dict[str, set[str]] = field(factory=lambda: defaultdict(set))
    """The launch configs of the kernels that would have been autotuned."""

    def add(self, other: "Launches") -> None:
        self.counts += other.counts
        for name, configs in other.configs.items():
            self.configs[name] |= configs

    def matching(self, part_of_name: str) -> int:
        return sum(count for name, count in self.counts.items() if part_of_name in name)

    def sorted_configs(self) -> dict[str, list[str]]:
        return {name: sorted(configs) for name, configs in sorted(self.configs.items())}


_open: list[Launches] = []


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
def _patched_triton() -> Iterator[None]:
    from triton import knobs
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    fitting: dict[tuple[Any, ...], Any] = {}

    def run_pinned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        return _run_first_that_fits(tuner, args, kwargs, fitting)

    launcher = InterpretedFunction if knobs.runtime.interpret else JITFunction
    launch = launcher.run

    def run_counted(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        result = launch(kernel, *args, **kwargs)
        for launches in _open:
            launches.counts[kernel.fn.__name__] += 1
        return result

    with ExitStack() as patches:
        patches.enter_context(patch.object(Autotuner, "run", run_pinned))
        patches.enter_context(patch.object(launcher, "run", run_counted))
        yield


def _run_first_that_fits(
    tuner: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    fitting: dict[tuple[Any, ...], Any],
) -> Any:
    from triton.runtime.errors import OutOfResources

    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    arguments = tuner.nargs | kwargs
    candidates = _in_fixed_order(tuner.prune_configs(kwargs))
    key = (tuner, *map(id, candidates), *map(_compile_key, arguments.values()))
    name = tuner.base_fn.__name__
    for config in [fitting[key]] if key in fitting else candidates:
        if config.pre_hook is not None:
            config.pre_hook(arguments | config.all_kwargs())
        try:
            result = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        except OutOfResources:
            continue
        fitting[key] = config
        for launches in _open:
            launches.configs[name].add(_describe(config))
        tuner.nargs = None
        return result
    raise NotRun(f"none of the launch configs of {name} fits this GPU")


def _in_fixed_order(configs: list[Any]) -> list[Any]:
    from triton import knobs

    if knobs.runtime.interpret:
        # The lists run from small tiles to large, and the interpreter pays by the tile.
        return configs[::-1]
    # Four warps fill one of Hopper's matrix units; fewer compile slowly, and spill registers.
    return sorted(configs, key=lambda config: abs(config.num_warps - _PREFERRED_WARPS))


def _compile_key(argument: Any) -> Any:
    """Whatever could decide whether a config fits, so that the choice has no history."""
    if hasattr(argument, "data_ptr"):
        return argument.dtype, argument.data_ptr() % 16
    return argument if isinstance(argument, int | float | str | None) else type(argument)


def _describe(config: Any) -> str:
    settings = config.kwargs | {"warps": config.num_warps, "stages": config.num_stages}
    return " ".join(f"{name}={value}" for name, value in settings.items())
