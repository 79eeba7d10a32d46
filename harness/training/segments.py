"""A run's stretches: the steps that were trained on one runtime, with the same kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

Stretch = dict[str, Any]
"""`first` and `last` step, `runtime`, `plan`, `gates`, `backends` and `launch_configs`."""


def extend(earlier: Sequence[Stretch], new: Stretch) -> list[Stretch]:
    """A stretch that goes on in the same way leaves no mark, so the receipt has the same bytes."""
    if not earlier or manner(earlier[-1]) != manner(new):
        return [*earlier, new]
    return [*earlier[:-1], combine([earlier[-1], new]) | {"gates": new["gates"]}]


def manner(stretch: Mapping[str, Any]) -> list[Any]:
    """What decides a step's bits, beyond the checkpoint's key."""
    backends = {kernel: used["backend"] for kernel, used in stretch["backends"].items()}
    return [stretch["runtime"], stretch["plan"], backends]


def combine(stretches: Sequence[Stretch]) -> Stretch:
    """Those of several ranks, or that follow each other, all in one manner."""
    launches: dict[str, set[str]] = {}
    for stretch in stretches:
        for kernel, configs in stretch["launch_configs"].items():
            launches.setdefault(kernel, set()).update(configs)
    return stretches[0] | {
        "last": stretches[-1]["last"],
        "backends": {
            kernel: used | {"calls": sum(each["backends"][kernel]["calls"] for each in stretches)}
            for kernel, used in stretches[0]["backends"].items()
        },
        "launch_configs": {kernel: sorted(launches[kernel]) for kernel in sorted(launches)},
    }
