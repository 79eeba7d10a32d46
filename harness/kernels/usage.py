"""Count the calls of the bound kernels, and prove that their back ends ran."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from attrs import define, field

from harness.errors import KernelDidNotRun
from harness.kernels import backends
from harness.kernels.backends import Function
from harness.kernels.launch.launches import Launches
from harness.kernels.recomputing import is_recomputing_for_a_budget
from harness.receipts.results import KernelCalls

_EVIDENCE = {"fla": backends.LAUNCH_EVIDENCE, "fused": backends.FUSED_EVIDENCE}


def uses_triton(chosen: Mapping[str, str]) -> bool:
    return any(backend in _EVIDENCE for backend in chosen.values())


@define
class Usage:
    backends: Mapping[str, str]
    calls: Counter[str] = field(factory=Counter)
    launches: Launches = field(factory=Launches)
    for_a_budget: Counter[str] = field(factory=Counter)
    """Those of `calls` that a memory budget added. They depend on the allocator."""

    def require_ran(self, *, backward: bool) -> None:
        for kernel, backend in self.backends.items():
            if not self.calls[kernel]:
                raise KernelDidNotRun(f"the model never called the {backend} back end of {kernel}")
            if backend in _EVIDENCE:
                self._require_launches(kernel, backward=backward)

    def count(self, kernel: str) -> None:
        self.calls[kernel] += 1
        self.for_a_budget[kernel] += is_recomputing_for_a_budget()

    def counting(self, kernel: str, function: Function) -> Function:
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self.count(kernel)  # afterwards, for recomputing may stop a call before its launch
            return result

        return counted

    @contextmanager
    def set_aside(self) -> Iterator["Usage"]:
        """The calls and launches inside are counted in the usage that it gives, and not here."""
        aside, launches = Usage(self.backends), self.launches
        before = self.calls, launches.counts, launches.configs
        self.calls, launches.counts = aside.calls, aside.launches.counts
        launches.configs = aside.launches.configs
        try:
            yield aside
        finally:
            self.calls, launches.counts, launches.configs = before

    def add(self, other: "Usage") -> None:
        self.calls += other.calls
        self.launches.add(other.launches)

    def summary(self) -> dict[str, KernelCalls]:
        return {
            kernel: KernelCalls(backend=name, calls=self.calls[kernel] - self.for_a_budget[kernel])
            for kernel, name in self.backends.items()
        }

    def _require_launches(self, kernel: str, *, backward: bool) -> None:
        backend, calls = self.backends[kernel], self.calls[kernel]
        # A kernel that names no backward has none in Triton.
        names = _EVIDENCE[backend][kernel]
        for name, least in zip(names, (calls, int(backward)), strict=False):
            if (count := self.launches.matching(name)) < least:
                raise KernelDidNotRun(
                    f"silent fallback: the {backend} back end of {kernel} launched {count} "
                    f"Triton kernels named *{name}* in {calls} calls"
                )
