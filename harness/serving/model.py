"""A model as its consumer runs it: behind a server, or loaded from an export's files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import ClassVar

from attrs import frozen

from harness.errors import CannotTell
from harness.evaluation.reference import Prompt

LISTED = 20
"""How many of the likeliest tokens are asked for. vLLM gives no more by default."""

Logprobs = dict[int, float] | dict[str, float]
"""By the token's id or, if that is not given, by its text."""


class NotGiven(CannotTell):
    """A request failed at the server, or its answer lacks what was asked for."""


class Refused(NotGiven):
    """The server did no work on the request, so another form of it may be tried."""


@frozen
class Written:
    text: str
    """Without the stop token."""
    stopped: bool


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


@frozen
class PromptFault:
    cause: str
    """`tokenizer` or `template`."""
    found: list[int]
    trained: list[int]

    @property
    def place(self) -> int:
        pairs = zip_longest(self.found, self.trained)
        return next(place for place, (theirs, ours) in enumerate(pairs) if theirs != ours)

    def describe(self) -> str:
        counts = f"{len(self.found):,} tokens where training had {len(self.trained):,}"
        return f"{counts}, and they differ from token {self.place + 1:,} on"


def prompt_fault(model: ServedModel, prompt: Prompt) -> PromptFault | None:
    found, cause = model.tokenize(prompt.text, special=prompt.messages is None), "tokenizer"
    if found == prompt.tokens and prompt.messages is not None:
        found, cause = model.chat_tokens(prompt), "template"
    return None if found == prompt.tokens else PromptFault(cause, found, prompt.tokens)
