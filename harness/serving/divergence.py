"""How far a model's log-probabilities are from the reference's, and how far they may be."""

import math
from collections.abc import Iterable, Iterator, Sequence

from attrs import frozen

from harness.evaluation.metrics import DECIMALS
from harness.evaluation.reference import ReferenceRow, Token
from harness.serving.model import Logprobs, NotGiven, ServedModel

DRAWN = 8
"""How many of the reference's rows a server is asked about."""
_MARGIN, _LEAST_BOUND = 1.5, 0.02

Answers = Sequence[Sequence[Logprobs]]
"""By row, and by place from the first on."""


@frozen
class Divergence:
    nats: float
    """The root mean square of the differences. With tokens unlisted, it is at least this."""
    unlisted: float
    """The share of the reference's tokens that the model's lists left out."""


def ask(model: ServedModel, rows: Iterable[ReferenceRow]) -> Answers:
    return [[model.next_tokens(row.tokens[: p.context]) for p in row.places] for row in rows]


def divergence(rows: Sequence[ReferenceRow], answers: Answers, *, base: bool = False) -> Divergence:
    """From the adapter or, with `base`, from the base alone."""
    found = [
        difference
        for row, own in zip(rows, answers, strict=True)
        for place, listed in zip(row.places, own, strict=False)
        for difference in _differences(place.base if base else place.adapter, listed)
    ]
    if not found:
        raise NotGiven("none of the reference's tokens can be named to this server")
    unlisted = sum(not is_listed for _, is_listed in found) / len(found)
    return Divergence(root_mean_square([size for size, _ in found]), unlisted)


def _differences(tokens: Sequence[Token], listed: Logprobs) -> Iterator[tuple[float, bool]]:
    if not listed:
        raise NotGiven("the server gave no log-probabilities, and text alone proves nothing")
    by_name: dict[int | str, float] = dict(listed.items())
    by_id, least = isinstance(next(iter(listed)), int), min(listed.values())
    for token in tokens:
        names: Sequence[int | str] = [token.id] if by_id else token.spellings
        if found := [by_name[name] for name in names if name in by_name]:
            yield found[0] - token.logprob, True
        elif names:  # it is no likelier than the last of the list
            yield max(token.logprob - least, 0.0), False


def bound_for(rows: Sequence[ReferenceRow], answers: Answers) -> float:
    """From an export's answers: its worst rows, with a margin for other hardware."""
    pairs = list(zip(rows, answers, strict=True))
    pairs.sort(key=lambda pair: -divergence([pair[0]], [pair[1]]).nats)
    worst = divergence(*zip(*pairs[:DRAWN], strict=True))
    return round(max(_MARGIN * worst.nats, _LEAST_BOUND), DECIMALS)


def root_mean_square(values: Sequence[float]) -> float:
    return round(math.hypot(*values) / math.sqrt(len(values)), DECIMALS)
