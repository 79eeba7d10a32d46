"""One module a task. Training imports none of them."""

from collections.abc import Callable

from harness.evaluation.scorers import classify, generate
from harness.evaluation.scorers.interface import Scorer

SCORERS: dict[str, Callable[..., Scorer]] = {
    "classify": classify.choose_scorer,
    "generate": generate.choose_scorer,
}
"""By `data.task`. Each takes the adapter, the base's config, the examples and any class names."""
