"""Generate a completion or a chat's last answer, through the base's own output layer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config import Data
from harness.data.splits import Splits
from harness.identity.note import Note
from harness.tasks.generate.examples import Exchange, count_untrained_turns, read_exchanges
from harness.tasks.generate.format import GenerateFormat, find_template
from harness.tasks.interface import Task

if TYPE_CHECKING:
    from harness.models.heads import Head

_MOST_TRIALS = 100


class Generate(Task):
    example_type = Exchange
    uses_output_layer = True

    def read(self, path: Path, data: Data) -> list[Exchange]:
        return read_exchanges(path, data)

    def make_format(self, data: Data, tokenizer: Any, template_file: Path | None) -> GenerateFormat:
        template = find_template(tokenizer, template_file) if data.is_chat else None
        return GenerateFormat(tokenizer, data.max_tokens, template)

    def make_head(self, model: Any, note: Note) -> "Head":
        from harness.models.heads import NextToken

        return NextToken.on(model)

    def describe_splits(self, splits: Splits, data: Data) -> dict[str, Any]:
        return {"untrained_turns": count_untrained_turns(splits)} if data.messages else {}

    def trial_examples(self, path: Path, data: Data) -> list[Exchange]:
        """One for each order of roles, as that is what templates refuse."""
        first: dict[tuple[str, ...], Exchange] = {}
        for chat in self.read(path, data) if data.messages else ():
            if not isinstance(chat.prompt, str):
                first.setdefault(tuple(message["role"] for message in chat.prompt), chat)
        return list(first.values())[:_MOST_TRIALS]
