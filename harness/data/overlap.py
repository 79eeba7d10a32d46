"""What makes a score say less than it seems to: repeated rows, and answers that go unused."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from harness.data.examples import Example, Exchange, Message
from harness.data.splits import SPLITS, Splits

# Soft hyphen, zero-width space, non-joiner and joiner, direction marks, word joiner, BOM.
_INVISIBLE = dict.fromkeys((0xAD, *range(0x200B, 0x2010), 0x2060, 0xFEFF))


def count_shared(splits: Splits) -> dict[str, dict[str, int]]:
    """`shared["test"]["train"]` is the number of test rows whose text or prompt is in train."""
    names = [name for name in SPLITS if splits[name]]
    asked = {name: [_asked(row) for row in splits[name]] for name in names[1:]}
    wanted = {question for questions in asked.values() for question in questions}
    known = {
        name: wanted.intersection(one for row in splits[name] for one in _all_asked(row))
        for name in names[:-1]
    }
    shared: dict[str, dict[str, int]] = {}
    for earlier, later in combinations(names, 2):
        rows = sum(question in known[earlier] for question in asked[later])
        shared.setdefault(later, {})[earlier] = rows
    return shared


def count_repeated(splits: Splits) -> dict[str, int]:
    """The scored rows that ask what an earlier row of their split does."""
    held_out = {name: rows for name, rows in splits.items() if rows and name != "train"}
    return {name: len(rows) - len(set(map(_asked, rows))) for name, rows in held_out.items()}


def count_untrained_turns(splits: Splits) -> dict[str, int]:
    """The assistant's messages inside prompts, unless another row ends in that very message."""
    chats = {name: rows for name, rows in splits.items() if rows}
    used = {_openings(_whole(row), str)[-1] for rows in chats.values() for row in rows}
    return {
        name: sum(turn not in used for row in rows for turn in _earlier_answers(row.prompt))
        for name, rows in chats.items()
    }


def _earlier_answers(prompt: Sequence[Message]) -> Iterator[bytes]:
    for message, through_it in zip(prompt, _openings(prompt, str)[1:], strict=True):
        if message["role"] == "assistant":
            yield through_it


def _asked(row: Example | Exchange) -> str | bytes:
    question = row.text if isinstance(row, Example) else row.prompt
    return _plain(question) if isinstance(question, str) else _openings(question, _plain)[-1]


def _all_asked(row: Example | Exchange) -> Sequence[str | bytes]:
    """A chat also holds the prompt of each of its earlier answers."""
    if isinstance(row, Example) or isinstance(row.prompt, str):
        return [_asked(row)]
    turns = zip(_whole(row), _openings(row.prompt, _plain), strict=True)
    return [before for message, before in turns if message["role"] == "assistant"]


def _whole(chat: Exchange) -> list[Message]:
    before = () if isinstance(chat.prompt, str) else chat.prompt
    return [*before, {"role": "assistant", "content": chat.completion}]


def _openings(messages: Sequence[Message], spell: Callable[[str], str]) -> list[bytes]:
    """A digest of the first 0, 1, 2 and so on of the messages."""
    digests = [b""]
    for message in messages:
        turn = f"{message['role']} {spell(message['content'])}"
        digests.append(hashlib.sha256(digests[-1] + turn.encode()).digest())
    return digests


def _plain(text: str) -> str:
    """Without what differs only as typing does: white space, case, width and a final stop."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_INVISIBLE))
    text = "".join(text.casefold().split())
    return text.rstrip(".?!。") or text
