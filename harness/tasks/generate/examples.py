"""A prompt with its completion, read from two columns or from a chat."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import field, frozen

from harness.config import Data
from harness.data.examples import Example, Message
from harness.data.overlap import prefix_digests
from harness.data.reading import Cells, filled_cell, read_file, text_cell
from harness.data.records import parse_json
from harness.data.splits import Splits
from harness.data.tables import by_name, fold

_ROLES = ("system", "developer", "user", "assistant", "tool")


def _as_prompt(prompt: str | Sequence[Message]) -> str | tuple[Message, ...]:
    return prompt if isinstance(prompt, str) else tuple(prompt)


@frozen
class Exchange(Example):
    prompt: str | tuple[Message, ...] = field(converter=_as_prompt)
    """Text, or the messages before the assistant's last one."""
    completion: str

    @property
    def question(self) -> str | tuple[Message, ...]:
        return self.prompt

    def texts(self) -> Iterator[str]:
        prompt = self.prompt
        yield from [prompt] if isinstance(prompt, str) else (turn["content"] for turn in prompt)
        yield self.completion


def read_exchanges(path: Path, data: Data) -> list[Exchange]:
    def pair(name: str, cells: Cells) -> Exchange:
        return Exchange(name, filled_cell(cells, data.prompt), filled_cell(cells, data.completion))

    def chat(name: str, cells: Cells) -> Exchange:
        *before, last = _messages(cells, column)
        return Exchange(name, before, last["content"])

    if column := data.messages or "":
        return read_file(path, (column,), chat, data.encoding, "data.messages")
    named_by = "data.prompt and data.completion, or data.messages"
    return read_file(path, (data.prompt, data.completion), pair, data.encoding, named_by)


def _messages(cells: Cells, name: str) -> list[Message]:
    listed = cells.get(fold(name))
    if not isinstance(listed, list):
        written = filled_cell(cells, name)
        try:
            listed = parse_json(written)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not JSON: it begins {written[:40]!r}") from error
    if not isinstance(listed, list) or len(listed) < 2:
        raise ValueError(f"{name} must be a list of two or more messages")
    messages = []
    for number, item in enumerate(listed, start=1):
        try:
            messages.append(_message(item))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from error
    if messages[-1]["role"] != "assistant" or not messages[-1]["content"].strip():
        raise ValueError("the last message is the completion: the assistant's, and not empty")
    if not any(message["content"].strip() for message in messages[:-1]):
        raise ValueError("the messages before the last are all empty")
    return messages


def _message(item: Any) -> Message:
    fields = by_name(list(item.items())) if isinstance(item, dict) else {}
    # Parquet gives every message every key, as null where it has none.
    given = [key for key, value in fields.items() if value is not None]
    if set(given) != {"role", "content"}:
        found = ", ".join(given) or f"{item!r:.40}"
        raise ValueError(f"it must have role and content, and nothing else (found: {found})")
    role = fold(text_cell(fields, "role"))
    if role not in _ROLES:
        raise ValueError(f"the role {role!r} is none of {', '.join(_ROLES)}")
    return {"role": role, "content": text_cell(fields, "content")}


def count_untrained_turns(splits: Splits) -> dict[str, int]:
    """The assistant's messages inside prompts, unless another row ends in that very message."""
    chats = {name: rows for name, rows in splits.items() if rows}
    used = {prefix_digests(_whole(row), str)[-1] for rows in chats.values() for row in rows}
    return {
        name: sum(turn not in used for row in rows for turn in _earlier_answers(row.prompt))
        for name, rows in chats.items()
    }


def _earlier_answers(prompt: Sequence[Message]) -> Iterator[bytes]:
    for message, through_it in zip(prompt, prefix_digests(prompt, str)[1:], strict=True):
        if message["role"] == "assistant":
            yield through_it


def _whole(chat: Exchange) -> list[Message]:
    before = () if isinstance(chat.prompt, str) else chat.prompt
    return [*before, {"role": "assistant", "content": chat.completion}]
