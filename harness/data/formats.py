"""How a row's text becomes tokens, and which of them the loss covers."""

import hashlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from attrs import frozen
from jinja2 import TemplateError

from harness.config import Data
from harness.data.batches import MISSING, Row
from harness.data.examples import Example, Exchange
from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.files import read_limited

_TEXTS_AT_ONCE = 4096
_END_OF_THOUGHT = "</think>"
_MAX_TEMPLATE_BYTES = 1 << 20
_SAMPLE = Exchange("sample", "PROMPT", "COMPLETION")
# Some templates print today's date, and the same rows would give other tokens tomorrow.
FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "YymdbBaAHMS")
    + " }}{% endmacro %}"
)


@frozen
class Encoded:
    rows: list[Row]
    truncated: int
    unfinished: frozenset[int] = frozenset()
    """The rows whose completion was cut."""


@frozen
class ClassifyFormat:
    tokenizer: Any
    max_tokens: int
    suffix: str = ""

    def encode(self, examples: Sequence[Example], classes: Mapping[str, Sequence[str]]) -> Encoded:
        """A label that is not among the classes is MISSING here, and can never be predicted."""
        indices: dict[str, dict[str | None, int]] = {
            head: {name: index for index, name in enumerate(names)}
            for head, names in classes.items()
        }
        (suffix,) = _tokenize(self.tokenizer, [self.suffix], special=False)
        room, special = self.max_tokens - len(suffix), set(self.tokenizer.all_special_ids)
        if room < 2:
            raise UsageError(f"data.suffix has {len(suffix)} tokens: raise data.max_tokens")
        rows, truncated = [], 0
        texts = _tokenize(self.tokenizer, [example.text for example in examples], special=True)
        for example, tokens in zip(examples, texts, strict=True):
            if not tokens:
                raise UsageError(f"row {example.id} has no tokens: is this the base's tokenizer?")
            if len(tokens) > room:
                ending = tokens[-1:] if tokens[-1] in special else []
                tokens, truncated = tokens[: room - len(ending)] + ending, truncated + 1
            labels = {head: indices[head].get(example.labels[head], MISSING) for head in classes}
            rows.append(Row(array("i", tokens + suffix), labels))
        return Encoded(rows, truncated)

    def describe(self) -> dict[str, Any]:
        (sample,) = self.encode([Example("sample", "Some text, 123.", {})], {}).rows
        return {
            "task": "classify",
            "max_tokens": self.max_tokens,
            "suffix": self.suffix,
            "loss_mask": "the last token",
            "sample_tokens": digest_value(list(sample.tokens)),
        }


@frozen
class GenerateFormat:
    tokenizer: Any
    max_tokens: int
    chat_template: str | None = None

    def encode(self, exchanges: Sequence[Exchange]) -> Encoded:
        rows, truncated, unfinished = [], 0, set()
        marks = self._special_tokens()
        pairs = self.tokenize_pairs([self._render(exchange) for exchange in exchanges])
        for index, (prompt, completion) in enumerate(pairs):
            name = exchanges[index].id
            if not prompt:
                raise UsageError(f"the prompt of row {name} has no tokens")
            if self._unknown_token in completion:  # it would match any other such text
                raise UsageError(f"the tokenizer cannot spell the completion of row {name}")
            completion = self._ending_in_a_stop(completion, marks)
            if len(prompt) + len(completion) > self.max_tokens:
                room = max(self.max_tokens - len(completion), self.max_tokens // 2)
                opening = prompt[:1] if prompt[0] in marks else []
                prompt = opening + prompt[len(opening) :][len(opening) - room :]
                if len(completion) > (room := self.max_tokens - len(prompt)):
                    completion = completion[:room]
                    unfinished.add(index)
                truncated += 1
            rows.append(Row(array("i", prompt + completion), {}, start=len(prompt)))
        return Encoded(rows, truncated, frozenset(unfinished))

    def decode(self, tokens: Sequence[int]) -> str:
        return decode_exactly(self.tokenizer, tokens)

    def describe(self) -> dict[str, Any]:
        (sample,) = self.encode([_SAMPLE]).rows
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

    def stop_tokens(self) -> set[int]:
        """The one that ends every completion in training, and the tokenizer's own."""
        ((_, completion),) = self.tokenize_pairs([self._render(_SAMPLE)])
        last = self._ending_in_a_stop(completion, self._special_tokens())[-1]
        return {last, self.tokenizer.eos_token_id} - {None}

    def lead_in(self) -> str:
        """What the template puts between the prompt and an answer that has no thought."""
        return self._render(_SAMPLE)[1].partition(_SAMPLE.completion)[0]

    def tokenize_pairs(self, texts: Sequence[tuple[str, str]]) -> Iterator[tuple[list[int], ...]]:
        """Of rendered text. A prompt has the tokens that it has alone, as when it is asked."""
        is_plain = self.chat_template is None
        prompts = _tokenize(self.tokenizer, [prompt for prompt, _ in texts], special=is_plain)
        wholes = _tokenize(self.tokenizer, ["".join(pair) for pair in texts], special=is_plain)
        for prompt, whole, (_, completion) in zip(prompts, wholes, texts, strict=True):
            # Out of the whole where it can be: alone, SentencePiece would begin it with a space.
            if whole[: len(prompt)] == prompt:
                yield prompt, whole[len(prompt) :]
            else:
                yield prompt, *_tokenize(self.tokenizer, [completion], special=False)

    def _render(self, exchange: Exchange) -> tuple[str, str]:
        prompt = exchange.prompt
        if self.chat_template is None:
            if not isinstance(prompt, str):
                raise UsageError(f"row {exchange.id} has messages, and the format has no template")
            return prompt, exchange.completion
        before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        after = [*before, {"role": "assistant", "content": exchange.completion}]
        _, thinks, answer = exchange.completion.rpartition(_END_OF_THOUGHT)
        # With thinking left on, an empty thought would be part of every completion.
        options = template_options(self.chat_template, bool(thinks))
        render = partial(self.tokenizer.apply_chat_template, tokenize=False, **options)
        try:
            asked, whole = render(before, add_generation_prompt=True), render(after)
        except (TemplateError, TypeError) as error:
            raise UsageError(f"the chat template refuses row {exchange.id}: {error}") from error
        if not whole.startswith(asked) or answer.strip() not in whole.removeprefix(asked):
            raise UsageError(
                f"for row {exchange.id}, the chat template does not give its prompt and then the "
                "completion, so the two cannot be told apart: give another in data.chat_template"
            )
        return asked, whole.removeprefix(asked)

    @cached_property
    def _unknown_token(self) -> int | None:
        """A byte-level tokenizer needs none, and may give its end token that name."""
        unknown = self.tokenizer.unk_token_id
        return None if unknown == self.tokenizer.eos_token_id else unknown

    def _special_tokens(self) -> set[int]:
        return {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    def _ending_in_a_stop(self, tokens: list[int], marks: set[int]) -> list[int]:
        """A template closes the turn with a token of its own, and may add white space or more."""
        stop = None
        for index in reversed(range(len(tokens)) if self.chat_template else ()):
            if tokens[index] in marks:
                stop = index
            elif self.decode(tokens[index : index + 1]).strip():
                break
        if stop is not None:
            return tokens[: stop + 1]
        if self.tokenizer.eos_token_id is None:
            raise UsageError("the tokenizer has no end token, so a completion could never stop")
        return [*tokens, self.tokenizer.eos_token_id]


Format = ClassifyFormat | GenerateFormat


def choose_format(data: Data, tokenizer: Any, template_file: Path | None = None) -> Format:
    if data.task == "classify":
        return ClassifyFormat(tokenizer, data.max_tokens, data.suffix)
    template = _chat_template(tokenizer, template_file) if data.is_chat else None
    return GenerateFormat(tokenizer, data.max_tokens, template)


def template_options(template: str, thinking: bool | None) -> dict[str, Any]:
    """For `apply_chat_template`, wherever a chat is rendered. With None, the template chooses."""
    options = {} if thinking is None else {"enable_thinking": thinking}
    return {"chat_template": FIXED_DATE + template, **options}


def thinking_of(exchanges: Sequence[Exchange]) -> str:
    """`on` if every row is prompted to think, `off` if none is, or `mixed`."""
    modes = {"on" if _END_OF_THOUGHT in row.completion else "off" for row in exchanges}
    return modes.pop() if len(modes) == 1 else "mixed"


def digest_template(template: str) -> str:
    return hashlib.sha256(template.encode()).hexdigest()


def read_template(file: Path) -> str:
    try:
        return read_limited(file, _MAX_TEMPLATE_BYTES).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError as error:
        raise UsageError(f"the chat template {file.name} is not UTF-8") from error


def require_rows_fit(rows: Sequence[Row], longest: int, vocabulary: int) -> None:
    if (found := max((len(row.tokens) for row in rows), default=0)) > longest:
        raise UsageError(
            f"a row has {found} tokens, and this base attends to {longest}: lower data.max_tokens"
        )
    if any(max(row.tokens) >= vocabulary for row in rows):
        raise UsageError("a row has a token that the base lacks: is this its tokenizer?")


def decode_exactly(tokenizer: Any, tokens: Sequence[int]) -> str:
    return tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def open_ended(tokenizer: Any, texts: Sequence[str]) -> Iterator[list[int]]:
    """Texts that go on: each has the tokenizer's opening token, if any, and no closing one."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = list(texts[start : start + _TEXTS_AT_ONCE])
        encoded = tokenizer(some, return_special_tokens_mask=True, verbose=False)
        for tokens, added in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
            least = int(tokens[:1] == [tokenizer.bos_token_id])  # all that an empty text has
            yield tokens[: max((i + 1 for i, mark in enumerate(added) if not mark), default=least)]


def _chat_template(tokenizer: Any, file: Path | None) -> str:
    if file:
        return read_template(file)
    try:
        return tokenizer.get_chat_template()
    except ValueError as error:
        raise UsageError(
            "the base has no chat template: name a Jinja file in data.chat_template"
        ) from error


def _tokenize(tokenizer: Any, texts: Sequence[str], *, special: bool) -> Iterator[list[int]]:
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        yield from tokenizer(
            list(texts[start : start + _TEXTS_AT_ONCE]),
            add_special_tokens=special,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
