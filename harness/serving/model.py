"""A model as its consumer runs it: behind a server, or loaded from an export's files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from attrs import frozen

from harness.errors import CannotTell
from harness.evaluation.reference import Prompt

LISTED = 20
"""How many of the likeliest tokens are asked for. vLLM gives no more by default."""

Logprobs = dict[int, float] | dict[str, float]
"""By the token's id or, if that is not given, by its text."""


class NotGiven(CannotTell):
    """The server refused a request, or its answer lacks what was asked for."""


@frozen
class Written:
    text: str
    """Without the stop token."""
    stopped: bool
    last: int | None = None
    """The id of the last token, if that is given."""


class ServedModel(ABC):
    shows_tokens: ClassVar[bool] = True
    """Whether it has `tokenize`, `chat_tokens` and `surprise`."""

    @abstractmethod
    def next_tokens(self, tokens: Sequence[int]) -> Logprobs:
        """The likeliest tokens after these."""

    @abstractmethod
    def generate(self, prompts: Sequence[Sequence[int]], limit: int) -> Iterator[Written]:
        """Greedily, and at most `limit` tokens after each."""

    def surprise(self, tokens: Sequence[int], start: int) -> float:
        """The summed negative log-probability of the tokens from `start` on."""
        raise NotGiven("this server gives no probabilities for tokens that it did not choose")

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        raise NotGiven("this server does not show its tokens")

    def chat_tokens(self, prompt: Prompt, *, as_default: bool = False) -> list[int]:
        """With `as_default`, for a client that does not say whether to think."""
        raise NotGiven("this server does not show what its chat template gives")


def prompt_fault(model: ServedModel, prompt: Prompt) -> tuple[str, str] | None:
    """Whether the `tokenizer` or the `template` gives this row other tokens, and where."""
    found, cause = model.tokenize(prompt.text, special=prompt.messages is None), "tokenizer"
    if found == prompt.tokens and prompt.messages is not None:
        found, cause = model.chat_tokens(prompt), "template"
    if found == prompt.tokens:
        return None
    pairs = zip([*found, None], [*prompt.tokens, None], strict=False)
    first = next(number for number, (theirs, ours) in enumerate(pairs, 1) if theirs != ours)
    counts = f"{len(found):,} tokens where training had {len(prompt.tokens):,}"
    return cause, f"{counts}, and they differ from token {first:,} on"
