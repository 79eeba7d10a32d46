"""Choose the rows and places where an adapter differs most from its base, and record them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from harness.adapters import InstalledAdapter
from harness.data.tokens import decode_exactly
from harness.evaluation.metrics import DECIMALS
from harness.evaluation.reference import SCALES, Place, Prompt, Token
from harness.tasks.generate import Exchange, GenerateFormat

ROWS, PLACES, TOKENS = 32, 4, 5
FIRST_PLACES = 64
"""How far into an answer places are looked for."""

Read = Callable[[Sequence[int]], Tensor]
"""From the lengths of some contexts in one row to the log-probabilities after each."""


def choose_places(
    installed: InstalledAdapter,
    read: Read,
    contexts: Sequence[int],
    spell: Callable[[int], list[str]],
) -> list[Place]:
    """The first of these, and the others at which the base is furthest from the adapter."""
    adapter = read(contexts)
    with installed.without_delta():
        base = read(contexts)
    gaps = _divergence(adapter, base)[1:].argsort(descending=True, stable=True) + 1
    chosen = sorted([0, *gaps[: PLACES - 1].tolist()])
    adapter, base, contexts = adapter[chosen], base[chosen], [contexts[i] for i in chosen]
    scaled = []
    for scale in SCALES:
        with installed.scaled(scale):
            scaled.append(_divergence(adapter, read(contexts) if scale else base))

    def likeliest(logprobs: Tensor) -> list[Token]:
        ids = _likeliest(logprobs).tolist()
        return [Token(one, round(float(logprobs[one]), DECIMALS), spell(one)) for one in ids]

    return [
        Place(context, likeliest(ours), likeliest(theirs), [round(x, DECIMALS) for x in gaps])
        for context, ours, theirs, gaps in zip(
            contexts, adapter, base, torch.stack(scaled, 1).tolist(), strict=True
        )
    ]


def _likeliest(logprobs: Tensor) -> Tensor:
    # `topk` breaks ties in no stated order, so it only says which tokens are worth sorting.
    least = logprobs.topk(min(TOKENS, logprobs.shape[-1])).values[..., -1:]
    (near,) = torch.atleast_2d(~(logprobs < least)).any(0).nonzero(as_tuple=True)
    return near[logprobs[..., near].argsort(dim=-1, descending=True, stable=True)[..., :TOKENS]]


def _divergence(adapter: Tensor, other: Tensor) -> Tensor:
    return (adapter - other).gather(1, _likeliest(adapter)).square().mean(1).sqrt()


@frozen
class Spelling:
    tokenizer: Any

    def __call__(self, token: int) -> list[str]:
        """Its text, and its entry in the vocabulary: servers give one or the other."""
        entry = self.tokenizer.convert_ids_to_tokens(token)
        if entry is None or token in self.tokenizer.added_tokens_decoder:
            return []
        # At the start of a text, SentencePiece drops a token's leading space.
        once, twice = (decode_exactly(self.tokenizer, [token] * times) for times in (1, 2))
        text = twice.removeprefix(once)
        return [] if "\N{REPLACEMENT CHARACTER}" in text else list(dict.fromkeys([text, entry]))


def describe_prompt(form: GenerateFormat, exchange: Exchange) -> Prompt:
    """Whole, however long it is."""
    text, chat = form.as_asked(exchange)
    tokens = form.tokenizer.encode(text, add_special_tokens=not chat, verbose=False)
    return Prompt(text, tokens, *(chat or ()))
