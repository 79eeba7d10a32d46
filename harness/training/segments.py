"""A run's segments: the steps that were trained on one runtime, with the same kernels."""

from collections.abc import Sequence

from attrs import evolve

from harness.receipts.results import Segment


def extend(earlier: Sequence[Segment], new: Segment) -> list[Segment]:
    """A segment that goes on in the same way leaves no mark, so the receipt has the same bytes."""
    if not earlier or not is_alike(earlier[-1], new):
        return [*earlier, new]
    return [*earlier[:-1], evolve(combine([earlier[-1], new]), gates=new.gates)]


def is_alike(one: Segment, other: Segment) -> bool:
    """In all that decides a step's bits, beyond the checkpoint's key."""
    backends = [{k: used.backend for k, used in each.backends.items()} for each in (one, other)]
    return (one.runtime, one.plan, backends[0]) == (other.runtime, other.plan, backends[1])


def combine(segments: Sequence[Segment]) -> Segment:
    """Those of several ranks, or that follow each other, all alike."""
    launches: dict[str, set[str]] = {}
    for segment in segments:
        for kernel, configs in segment.launch_configs.items():
            launches.setdefault(kernel, set()).update(configs)
    return evolve(
        segments[0],
        last=segments[-1].last,
        backends={
            kernel: evolve(used, calls=sum(each.backends[kernel].calls for each in segments))
            for kernel, used in segments[0].backends.items()
        },
        launch_configs={kernel: sorted(launches[kernel]) for kernel in sorted(launches)},
    )
