"""How completions and chats become tokens, and which of them have a loss."""

import contextlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any, ClassVar

from attrs import evolve, frozen

from harness.config import Data
from harness.data.examples import Message
from harness.data.progress import progress
from harness.data.rows import Encoded, Row
from harness.data.tokens import (
    boundary_text,
    decode_exactly,
    digest_template,
    tokenize,
    tokenize_in_pieces,
)
from harness.errors import UsageError
from harness.identity.adapter import Note
from harness.identity.canonical import digest_value
from harness.tasks.chats import Exchange, has_thought
from harness.tasks.generate_readme import make_readme
from harness.tasks.interface import ReadmeParts
from harness.tasks.messages import as_text
from harness.tasks.templates import ChatTemplate, for_a_template

NOTED = ("format", "messages", "prompt", "completion", "text", "chat", "train_on")
"""The params under `data` that an adapter remembers."""
EXAMPLES_AT_ONCE = 256
_SAMPLE = Exchange("sample", "PROMPT", "COMPLETION")
_THINKING_SAMPLE = evolve(_SAMPLE, completion="<think>\nTHOUGHT\n</think>\n\nCOMPLETION")
_CALL = {"id": "sample001", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}

_Pair = tuple[str, str]
"""A rendered prompt, and the text that follows it."""


@frozen
class GenerateFormat:
    tokenizer: Any
    max_tokens: int
    chat_template: str | None = None
    data: Data | None = None

    has_prompts: ClassVar[bool] = True
    """Whether a row asks something, so that there is an answer to decode and to compare."""

    def encode(self, exchanges: Sequence[Exchange], note: Note | None = None) -> Encoded:
        return self._encode(exchanges, every=False)

    def encode_for_training(
        self, exchanges: Sequence[Exchange], note: Note | None = None
    ) -> Encoded:
        return self._encode(exchanges, every=self._trains_all_answers)

    def encode_prompts(self, exchanges: Sequence[Exchange], note: Note | None = None) -> Encoded:
        """What decoding starts from. A prompt is cut as it would be with no completion.

        Thinking is on if the row's answer has a thought or, with no answer, if the note says so.
        """
        rows, truncated = [], 0
        prompts = self._prompt_tokens(exchanges, thinks=bool(note and note.thinking == "on"))
        for exchange, prompt in zip(exchanges, prompts, strict=True):
            require_tokens(prompt, exchange)
            truncated += len(prompt) > self.max_tokens
            rows.append(Row(array("i", self._end_of(prompt, self.max_tokens)), {}))
        return Encoded(rows, truncated)

    def as_asked(self, exchange: Exchange) -> tuple[str, tuple[Any, Any, bool] | None]:
        """A prompt's text; and for a chat its messages, its tools and whether thinking is on."""
        if not self._template:
            return "".join(as_texts(exchange)[: 1 if self.has_prompts else 2]), None
        (chat, tools), thinks = for_a_template(exchange), has_thought(exchange.messages[-1])
        return self._template.render_prompt(exchange, thinks), (chat[:-1], tools, thinks)

    def decode(self, tokens: Sequence[int]) -> str:
        return decode_exactly(self.tokenizer, tokens)

    def describe(self) -> dict[str, Any]:
        (sample,) = self.encode([self._sample]).rows
        template = self.chat_template
        return {
            "task": "generate",
            "max_tokens": self.max_tokens,
            "chat_template": template and digest_template(template),
            "loss_mask": {
                "masked": self.decode(sample.tokens[: sample.start]),
                "trained": self.decode(sample.tokens[sample.start :]),
            },
            "sample_tokens": digest_value([list(sample.tokens), sample.start]),
        }

    def make_note(self, exchanges: Sequence[Exchange]) -> Note:
        modes = set[str]()
        for exchange in progress("looking for thoughts", exchanges) if self.chat_template else ():
            chat, places = exchange.messages, exchange.answers(every=self._trains_all_answers)
            modes.update("on" if has_thought(chat[place]) else "off" for place in places)
        thinking = "mixed" if len(modes) > 1 else next(iter(modes), None)
        data = {name: getattr(self.data, name) for name in NOTED} if self.data else {}
        return Note(self.describe(), thinking=thinking, data=data)

    def results(self) -> dict[str, Any]:
        return {"chat_template": self.chat_template}

    def readme(self, note: Note) -> ReadmeParts:
        return make_readme(self.chat_template, note.thinking, self.stop_tokens())

    def stop_tokens(self) -> set[int]:
        """Those that end an answer and a tool call in training, and the tokenizer's own."""
        stops = (self.answer_stop, self._call_stop, self.tokenizer.eos_token_id)
        return {token for token in stops if token is not None}

    def lead_in(self) -> str:
        """What the template puts between the prompt and an answer that has no thought."""
        return self._render(_SAMPLE, [1])[0][1].partition("COMPLETION")[0]

    def tokenize_pairs(
        self, pairs: Sequence[_Pair], boundary: str = ""
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Of rendered text. A prompt has the tokens that it has alone, as when it is asked.

        A `boundary` only saves time.
        """
        texts = [text for asked, answered in pairs for text in (asked, asked + answered)]
        tokens = (
            tokenize_in_pieces(self.tokenizer, texts, boundary)
            if boundary
            else self._tokenize(texts)
        )
        for _, answered in pairs:
            prompt, whole = next(tokens), next(tokens)
            # From the whole where it can be: alone, SentencePiece would begin it with a space.
            if whole[: len(prompt)] == prompt:
                yield prompt, whole[len(prompt) :]
            else:
                yield prompt, next(tokenize(self.tokenizer, [answered], special=False))

    def _encode(self, exchanges: Sequence[Exchange], *, every: bool) -> Encoded:
        rows: list[Row] = []
        truncated, unfinished = 0, set()
        for answers in self._answers(exchanges, every):
            first = len(rows)
            for prompt, completion in answers:
                if len(prompt) + len(completion) > self.max_tokens:
                    room = max(self.max_tokens - len(completion), self.max_tokens // 2)
                    prompt, truncated = self._end_of(prompt, room), truncated + 1
                    if len(completion) > (room := self.max_tokens - len(prompt)):
                        completion = completion[:room]
                        unfinished.add(len(rows))
                elif _extend_a_row(rows, first, prompt, completion):
                    continue
                rows.append(Row(array("i", prompt + completion), {}, start=len(prompt)))
        return Encoded(rows, truncated, frozenset(unfinished))

    def _answers(
        self, exchanges: Sequence[Exchange], every: bool
    ) -> Iterator[list[tuple[list[int], list[int]]]]:
        """For each exchange, the tokens of each answer's prompt, and its own up to the stop."""
        remaining = iter(exchanges)
        while some := list(islice(remaining, EXAMPLES_AT_ONCE)):
            places = [exchange.answers(every=every) for exchange in some]
            rendered = list(chain.from_iterable(map(self._render, some, places)))
            pairs = self.tokenize_pairs(rendered, self._boundary)
            for exchange, own in zip(some, places, strict=True):
                messages, answers = exchange.messages, []
                for place in own:
                    prompt, completion = next(pairs)
                    require_tokens(prompt, exchange)
                    self._require_spelt(completion, exchange)
                    answers.append((prompt, self._stopped(completion, messages[place])))
                yield answers

    def _render(self, exchange: Exchange, places: Sequence[int]) -> list[_Pair]:
        template = self._template
        return template.render_answers(exchange, places) if template else [as_texts(exchange)]

    def _prompt_tokens(self, exchanges: Sequence[Exchange], *, thinks: bool) -> Iterator[list[int]]:
        def render(exchange: Exchange) -> str:
            if not self._template:
                return as_texts(exchange)[0]
            own = has_thought(exchange.messages[-1]) if exchange.completion else thinks
            return self._template.render_prompt(exchange, own)

        return self._tokenize(list(map(render, exchanges)))

    def _tokenize(self, texts: Sequence[str]) -> Iterator[list[int]]:
        return tokenize(self.tokenizer, texts, special=self.chat_template is None)

    def _end_of(self, prompt: list[int], room: int) -> list[int]:
        """As much as there is room for, after any opening token."""
        opening = prompt[:1] if prompt[0] in self._special_tokens else []
        return opening + prompt[len(opening) :][len(opening) - room :]

    def _require_spelt(self, tokens: Sequence[int], exchange: Exchange) -> None:
        if self._unknown_token in tokens:  # it would match any other such text
            raise UsageError(f"the tokenizer cannot spell the completion of row {exchange.id}")

    def _stopped(self, tokens: list[int], message: Message) -> list[int]:
        """A call may end in a special token of its own, after which the turn goes on."""
        closing = self._closing_tokens(tokens)
        if "tool_calls" in message or self._trains_all_answers:
            closing = [place for place in closing if tokens[place] in self._stops]
        return tokens[: closing[0] + 1] if closing else [*tokens, self._end_token]

    def _closing_tokens(self, tokens: Sequence[int]) -> list[int]:
        """Where the special tokens are with which a template closes a turn, among white space."""
        places = []
        for index in reversed(range(len(tokens)) if self.chat_template else ()):
            if tokens[index] in self._special_tokens:
                places.append(index)
            elif not self._is_blank(tokens[index]):
                break
        return places[::-1]

    def _sample_tokens(self, exchange: Exchange) -> list[int]:
        return next(self.tokenize_pairs(self._render(exchange, [1])))[1]

    @cached_property
    def _sample(self) -> Exchange:
        """A template whose prompt always opens a thought takes only answers that have one."""
        for sample in (_SAMPLE, _THINKING_SAMPLE):
            with contextlib.suppress(UsageError):
                self._render(sample, [1])
                return sample
        return _SAMPLE

    @cached_property
    def _stops(self) -> set[int]:
        return self.stop_tokens()

    @cached_property
    def answer_stop(self) -> int:
        closing = self._closing_tokens(tokens := self._sample_tokens(self._sample))
        return tokens[closing[0]] if closing else self._end_token

    @cached_property
    def _boundary(self) -> str:
        return boundary_text(self.tokenizer, self.answer_stop) if self.chat_template else ""

    @cached_property
    def _is_blank(self) -> Callable[[int], bool]:
        return cache(lambda token: not self.decode([token]).strip())

    @cached_property
    def _call_stop(self) -> int | None:
        """A token that ends a turn of calls in place of the usual one, and ends no earlier call."""
        for calls in ([_CALL, _CALL | {"id": "sample002"}], [_CALL]):
            message = {"role": "assistant", "content": "", "tool_calls": str(as_text(calls))}
            with contextlib.suppress(UsageError):  # the template takes one call, or none
                tokens = self._sample_tokens(evolve(_SAMPLE, completion=[message]))
                closing = [tokens[place] for place in self._closing_tokens(tokens)]
                if self.answer_stop in closing:
                    return None
                return next((token for token in closing[::-1] if tokens.count(token) == 1), None)
        return None

    @property
    def _trains_all_answers(self) -> bool:
        return bool(self.data and self.data.trains_all_answers)

    @cached_property
    def _template(self) -> ChatTemplate | None:
        if self.chat_template is None:
            return None
        checks = bool(self.data and self.data.reads_whole_chats)
        return ChatTemplate(self.tokenizer, self.chat_template, checks)

    @cached_property
    def _end_token(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise UsageError("the tokenizer has no end token, so a completion could never stop")
        return self.tokenizer.eos_token_id

    @cached_property
    def _unknown_token(self) -> int | None:
        """A byte-level tokenizer needs none, and may give its end token that name."""
        unknown = self.tokenizer.unk_token_id
        return None if unknown == self.tokenizer.eos_token_id else unknown

    @cached_property
    def _special_tokens(self) -> set[int]:
        return {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}


def as_texts(exchange: Exchange) -> _Pair:
    if not (isinstance(exchange.prompt, str) and isinstance(exchange.completion, str)):
        raise UsageError(
            f"row {exchange.id} has messages, and the format has no template: "
            "without a chat template, an adapter takes only prompts and completions of text"
        )
    return exchange.prompt, exchange.completion


def require_tokens(prompt: Sequence[int], exchange: Exchange) -> None:
    if not prompt:
        raise UsageError(f"the prompt of row {exchange.id} has no tokens")


def _extend_a_row(rows: list[Row], first: int, prompt: list[int], completion: list[int]) -> bool:
    """Add an answer to one of its chat's rows, from `first` on, if its prompt begins with it."""
    for index in reversed(range(first, len(rows))):
        row, end = rows[index], len(rows[index].tokens)
        if prompt[:end] == list(row.tokens):
            masked = (*row.masked, (end, len(prompt)))
            rows[index] = evolve(row, tokens=array("i", prompt + completion), masked=masked)
            return True
    return False
