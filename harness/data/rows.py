"""An example as tokens, with what the loss covers."""

from collections.abc import Sequence

from attrs import frozen

from harness.errors import UsageError

MISSING = -1
COMPLETION = "completion"
"""The one head of a model that generates."""


@frozen
class Row:
    tokens: Sequence[int]
    labels: dict[str, int]
    """The class for each head, or MISSING. Empty for a row with a completion."""
    start: int = 0
    """Where the completion begins, if there is one."""

    @property
    def places(self) -> range:
        """What the heads read: the token before each of the completion's, or else the last."""
        end = len(self.tokens) - 1
        return range(self.start - 1, end) if self.start else range(end, end + 1)

    @property
    def targets(self) -> dict[str, Sequence[int]]:
        """By head, the class at each of `places`."""
        if self.start:
            return {COMPLETION: self.tokens[self.start :]}
        return {head: [label] for head, label in self.labels.items()}


@frozen
class Encoded:
    rows: list[Row]
    truncated: int
    unfinished: frozenset[int] = frozenset()
    """The rows whose completion was cut."""


def require_rows_fit(rows: Sequence[Row], longest: int, vocabulary: int) -> None:
    if (found := max((len(row.tokens) for row in rows), default=0)) > longest:
        raise UsageError(
            f"a row has {found} tokens, and this base attends to {longest}: lower data.max_tokens"
        )
    if any(max(row.tokens) >= vocabulary for row in rows):
        raise UsageError("a row has a token that the base lacks: is this its tokenizer?")
