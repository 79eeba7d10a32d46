"""A prompt and its completion become tokens, and the loss covers the completion's."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from attrs import frozen
from jinja2 import TemplateError

from harness.data.rows import Encoded, Row
from harness.data.tokens import decode_exactly, tokenize
from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.files import read_limited
from harness.identity.note import Note
from harness.tasks.generate.examples import Exchange
from harness.tasks.interface import ReadmeParts

_END_OF_THOUGHT = "</think>"
_MAX_TEMPLATE_BYTES = 1 << 20
_SAMPLE = Exchange("sample", "PROMPT", "COMPLETION")
# Some templates print today's date, and the same rows would give other tokens tomorrow.
FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "YymdbBaAHMS")
    + " }}{% endmacro %}"
)

_CHATS = "It answers a chat, in the template that is saved here with its tokenizer."
_COMPLETES = "It completes plain text. It was trained with no chat template, so apply none."
_SOME_THINK = " Some of its answers in training began with a thought: see `enable_thinking` below."
_CHAT_PROMPT = """\
prompt = tokenizer.apply_chat_template(
    [{{"role": "user", "content": TEXT}}],
    add_generation_prompt=True,
    enable_thinking={thinking},{date}
    return_tensors="pt",
)["input_ids"]
"""
_WITH_FIXED_DATE = f"""
    # The template prints today's date, which in training was always this one.
    chat_template={FIXED_DATE!a} + tokenizer.chat_template,"""
_PLAIN_PROMPT = 'prompt = tokenizer.encode(TEXT, return_tensors="pt")\n'
_GENERATE = """
{prompt}greedy = {{"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 256}}
written = model.generate(prompt, eos_token_id={stops}, **greedy)[0, prompt.shape[1] :]
answer = tokenizer.decode(written, skip_special_tokens=True).strip()
"""


@frozen
class GenerateFormat:
    tokenizer: Any
    max_tokens: int
    chat_template: str | None = None

    def encode(self, exchanges: Sequence[Exchange], note: Note | None = None) -> Encoded:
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

    def make_note(self, exchanges: Sequence[Exchange]) -> Note:
        modes = {"on" if _END_OF_THOUGHT in row.completion else "off" for row in exchanges}
        thinking = modes.pop() if len(modes) == 1 else "mixed"
        return Note(self.describe(), thinking=thinking if self.chat_template else None)

    def results(self) -> dict[str, Any]:
        return {"chat_template": self.chat_template}

    def readme(self, note: Note) -> ReadmeParts:
        summary, prompt = _COMPLETES, _PLAIN_PROMPT
        if self.chat_template:
            summary = _CHATS + _SOME_THINK * (note.thinking == "mixed")
            dated = _WITH_FIXED_DATE * ("strftime_now" in self.chat_template)
            prompt = _CHAT_PROMPT.format(thinking=note.thinking == "on", date=dated)
        lines = _GENERATE.format(prompt=prompt, stops=sorted(self.stop_tokens()))
        return ReadmeParts(summary, "", lines)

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
        prompts = tokenize(self.tokenizer, [prompt for prompt, _ in texts], special=is_plain)
        wholes = tokenize(self.tokenizer, ["".join(pair) for pair in texts], special=is_plain)
        for prompt, whole, (_, completion) in zip(prompts, wholes, texts, strict=True):
            # Out of the whole where it can be: alone, SentencePiece would begin it with a space.
            if whole[: len(prompt)] == prompt:
                yield prompt, whole[len(prompt) :]
            else:
                yield prompt, *tokenize(self.tokenizer, [completion], special=False)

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


def template_options(template: str, thinking: bool | None) -> dict[str, Any]:
    """For `apply_chat_template`, wherever a chat is rendered. With None, the template chooses."""
    options = {} if thinking is None else {"enable_thinking": thinking}
    return {"chat_template": FIXED_DATE + template, **options}


def digest_template(template: str) -> str:
    return hashlib.sha256(template.encode()).hexdigest()


def read_template(file: Path) -> str:
    try:
        return read_limited(file, _MAX_TEMPLATE_BYTES).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError as error:
        raise UsageError(f"the chat template {file.name} is not UTF-8") from error


def find_template(tokenizer: Any, file: Path | None) -> str:
    if file:
        return read_template(file)
    try:
        return tokenizer.get_chat_template()
    except ValueError as error:
        raise UsageError(
            "the base has no chat template: name a Jinja file in data.chat_template"
        ) from error
