"""The kernel plan: for one GPU and one fla, the fastest config of each autotuned kernel in BF16."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.errors import NotRun, UsageError
from harness.identity.packages import package_version
from harness.kernels.launch.compiling import compiling_only
from harness.kernels.launch.launches import allowed_configs, describe_config, launch_with
from harness.kernels.patching import replaced

FORMAT = 1
Timings = dict[str, dict[str, float]]
"""Milliseconds by kernel and config, summed over its launches; infinite where one did not fit."""

_WARM_UP_MS, _MEASURE_MS = 3, 20


def describe_target() -> dict[str, str]:
    """What a timing holds for. The driver and the host hardly move it."""
    return {
        "gpu": torch.cuda.get_device_name(),
        "fla": package_version("fla"),
        "triton": package_version("triton"),
    }


def write_plan(path: Path, configs: Mapping[str, str], timed_on: Mapping[str, int]) -> None:
    plan = {"format": FORMAT, "for": describe_target(), "timed_on": timed_on, "configs": configs}
    try:
        path.write_text(json.dumps(plan, indent=2, sort_keys=True) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def read_plan(path: Path | None, device: str) -> dict[str, str]:
    """The configs by kernel; none without a plan. A plan that was made elsewhere is refused."""
    if path is None:
        return {}
    plan = _parse(path)
    if device != "cuda":
        raise UsageError(f"the kernel plan {path.name} is for a GPU, and the device is {device}")
    for key, found in describe_target().items():
        if (made_for := plan["for"].get(key)) != found:
            raise UsageError(
                f"the kernel plan {path.name} was made for the {key} {made_for}, "
                f"and this is {found}: run `harness tune` here, or go without a plan"
            )
    return plan["configs"]


def _parse(path: Path) -> dict[str, Any]:
    try:
        plan = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the kernel plan {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"the kernel plan {path.name} is not JSON: {error}") from error
    match plan:
        case {"format": version} if version != FORMAT:
            raise UsageError(
                f"the kernel plan {path.name} has format {version}, and this harness reads {FORMAT}"
            )
        case {"format": _, "for": dict(), "configs": dict(configs)} if configs:
            if all(isinstance(config, str) for config in configs.values()):
                return plan
    raise UsageError(f"{path.name} is not a kernel plan: `harness tune` writes one")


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
