"""An example as tokens, with what the loss covers."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from attrs import frozen

from harness.data.mapped import Mapped
from harness.errors import UsageError

MISSING = -1
COMPLETION = "completion"
"""The one head of a model that generates."""
PLACES_AT_ONCE = 1024
"""The FP32 logits of this many tokens take 1 GB at Qwen3.5's vocabulary."""


@frozen
class Row:
    tokens: Sequence[int]
    labels: dict[str, int]
    """The class for each head, or MISSING. Empty for a row with a completion."""
    start: int = 0
    """Where the completion begins, if there is one."""
    masked: Sequence[tuple[int, int]] = ()
    """Slices after `start` that have no loss, in order: the turns between a chat's answers."""

    @property
    def trained(self) -> list[slice]:
        """The runs of tokens that have a loss. There are none in a row that is classified."""
        edges = [self.start, *chain.from_iterable(self.masked), len(self.tokens)]
        return list(map(slice, edges[::2], edges[1::2])) if self.start else []

    @property
    def places(self) -> Sequence[int]:
        """What the heads read: the token before each trained one, or else the last."""
        end = len(self.tokens) - 1
        if self.masked:
            return [place for run in self.trained for place in range(run.start - 1, run.stop - 1)]
        return range(self.start - 1, end) if self.start else range(end, end + 1)

    @property
    def targets(self) -> dict[str, Sequence[int]]:
        """By head, the class at each of `places`."""
        if self.start:
            return {COMPLETION: [token for run in self.trained for token in self.tokens[run]]}
        return {head: [label] for head, label in self.labels.items()}


@frozen
class Encoded:
    rows: Sequence[Row]
    truncated: int
    unfinished: frozenset[int] = frozenset()
    """The rows whose completion was cut."""


@frozen(eq=False, repr=False)
class MappedRows(Mapped[Row]):
    sizes: np.ndarray
    """The number of tokens, and of places, in each row of the file."""
    highest_token: int


def row_sizes(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """The number of tokens in each row, and the number of its `places`."""
    if isinstance(rows, MappedRows):
        return rows.sizes[0, rows.indices], rows.sizes[1, rows.indices]
    sizes = np.array([(len(row.tokens), len(row.places)) for row in rows], np.int64).reshape(-1, 2)
    return sizes[:, 0], sizes[:, 1]


def row_lengths(rows: Sequence[Row]) -> np.ndarray:
    return row_sizes(rows)[0]


def require_rows_fit(rows: Sequence[Row], longest: int, vocabulary: int) -> None:
    if (found := row_lengths(rows).max(initial=0)) > longest:
        raise UsageError(
            f"a row has {found} tokens, and this base attends to {longest}: lower data.max_tokens"
        )
    if isinstance(rows, MappedRows) and rows.highest_token < vocabulary:
        return
    if any(max(row.tokens) >= vocabulary for row in rows):
        raise UsageError("a row has a token that the base lacks: is this its tokenizer?")
