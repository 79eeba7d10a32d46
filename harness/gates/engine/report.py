"""What a check measured."""

import math

from attrs import field, frozen
from torch import Tensor

from harness.errors import GateFailed


@frozen
class Figure:
    """One measurement of one tensor. It passes at or under its bound; NaN never does."""

    tensor: str
    measure: str
    value: float
    bound: float
    where: dict[str, int] = field(factory=dict)
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.value <= self.bound

    @property
    def share_of_bound(self) -> float:
        if self.passed:
            return self.value / self.bound if self.bound else 0.0
        return self.value / self.bound if self.bound and self.value > 0 else math.inf

    def __str__(self) -> str:
        place = "".join(f", {name} {index}" for name, index in self.where.items())
        detail = f" ({self.detail})" if self.detail else ""
        relation = "within" if self.passed else "over"
        value = f"{self.value:.0f}" if self.bound == 0 else f"{self.value:.3g}"
        return f"{self.tensor}{place}: {self.measure} {value}, {relation} {self.bound:.3g}{detail}"


@frozen
class Report:
    figures: tuple[Figure, ...] = field(converter=tuple[Figure, ...])
    notes: dict[str, int] = field(factory=dict)
    """Counts that are evidence and not errors, such as gradients too small to compare."""

    @property
    def failures(self) -> list[Figure]:
        return [figure for figure in self.figures if not figure.passed]

    @property
    def tensors(self) -> int:
        """How many tensors were compared."""
        return len({figure.tensor for figure in self.figures})

    @property
    def worst(self) -> Figure:
        return max(self.figures, key=lambda figure: figure.share_of_bound)

    def required(self) -> "Report":
        """This report, if it compared something and all of it passed; else `GateFailed`."""
        if not self.figures:
            raise GateFailed("nothing was compared", self)
        if self.failures:
            raise GateFailed("\n".join(map(str, self.failures)), self)
        return self


def fault(tensor: str, problem: str) -> Figure:
    """A failure that has no size."""
    return Figure(tensor, "faults", 1, 0, detail=problem)


def relative_difference(
    name: str, found: Tensor, expected: Tensor, bound: float, **where: int
) -> Figure:
    """Over the largest reference value. An all-zero reference gives NaN or infinity, and fails."""
    expected = expected.detach().double()
    largest = (found.detach().double() - expected).abs().max() / expected.abs().max()
    return Figure(name, "relative difference", float(largest), bound, where)
