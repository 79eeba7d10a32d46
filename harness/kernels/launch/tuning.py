"""Time every launch config of the autotuned kernels that some work launches."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from harness.errors import NotRun
from harness.kernels.launch.compiling import compiling_only
from harness.kernels.launch.launches import allowed_configs, describe_config, launch_with
from harness.kernels.patching import replaced

Timings = dict[str, dict[str, float]]
"""Milliseconds by kernel and config, summed over its launches; infinite where one did not fit."""

_WARM_UP_MS, _MEASURE_MS = 3, 20


def compile_configs(work: Callable[[], object]) -> None:
    from triton.runtime.autotuner import Autotuner

    def order_each(tuner: Any, *args: Any, **kwargs: Any) -> None:
        for config in allowed_configs(tuner, args, kwargs):
            launch_with(tuner, config, args, kwargs)

    with compiling_only(), replaced(Autotuner, run=order_each):
        work()


def time_configs(work: Callable[[], object]) -> Timings:
    """A kernel may write into its own input, so the results of the work are spoilt."""
    from triton.runtime.autotuner import Autotuner

    launches: dict[str, list[dict[str, float]]] = defaultdict(list)

    def time_each(tuner: Any, *args: Any, **kwargs: Any) -> None:
        times = {
            describe_config(config): _milliseconds(
                partial(launch_with, tuner, config, args, kwargs)
            )
            for config in allowed_configs(tuner, args, kwargs)
        }
        launches[tuner.base_fn.__name__].append(times)

    with replaced(Autotuner, run=time_each):
        work()
    return {
        name: {config: sum(times.get(config, math.inf) for times in each) for config in each[0]}
        for name, each in sorted(launches.items())
    }


def fastest(timings: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    if not timings:
        raise NotRun("no autotuned kernel was launched, so there is nothing to plan")
    chosen = {name: min(times, key=times.__getitem__) for name, times in timings.items()}
    if unfit := [name for name, config in chosen.items() if math.isinf(timings[name][config])]:
        raise NotRun(f"none of the launch configs of {unfit[0]} fits this GPU")
    return chosen


def _milliseconds(launch: Callable[[], object]) -> float:
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError
    from triton.testing import do_bench

    try:
        return do_bench(launch, warmup=_WARM_UP_MS, rep=_MEASURE_MS, return_mode="median")
    except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
        return math.inf
