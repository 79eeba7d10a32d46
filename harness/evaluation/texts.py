"""Find the tokenizer that goes with an adapter, identify it, and encode texts with it."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.data.tokens import (
    TOKENIZER_FILE,
    has_tokenizer,
    identify_tokenizer,
    load_tokenizer,
    open_ended,
)
from harness.errors import AdapterRefused, UsageError
from harness.identity.note import read_note
from harness.project.params import flatten
from harness.receipts.findings import differences
from harness.tasks.classify.format import ClassifyFormat
from harness.tasks.interface import Format

_NO_LIMIT = 1 << 30


@frozen
class Encoder:
    format: Format
    digest: str
    """Of the tokenizer."""
    padding: int

    def encode_labelled(self, text: str, labels: Sequence[str]) -> tuple[list[list[int]], int]:
        """The text with each label, tokenized as one, and where the labels' tokens begin.

        Alone, a label may get other tokens, and a text an end token. If a label takes over the
        text's last token, every candidate is scored from there.
        """
        texts = [text, *(f"{text} {label}" for label in labels)]
        alone, *rows = open_ended(self.format.tokenizer, texts)
        columns = zip(alone, *rows, strict=False)
        start = max(1, sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns)))
        endings = {tuple(row[start:]) for row in rows}
        if len(endings) < len(rows) or not all(endings):
            raise UsageError("the tokenizer does not tell all of the labels apart")
        return rows, start


def find_tokenizer(base: Path, adapter: Path, given: Path | None) -> Path:
    """The one that the adapter notes, or else its own, which training may have changed."""
    if not given and (trained := read_note(adapter).base.get("tokenizer")):
        for place in filter(has_tokenizer, (base, adapter, adapter / TOKENIZER_FILE)):
            if identify_tokenizer(place) == trained:
                return place
    for place in filter(has_tokenizer, [given] if given else [adapter, base]):
        return place
    where = f"at {given}" if given else f"in {adapter} or {base}"
    raise UsageError(f"there is no tokenizer {where}: name its file or folder with --tokenizer")


def load_encoder(
    place: Path, padding: int | None, trained: Mapping[str, Any] | None, form: Format | None
) -> Encoder:
    """`padding` is the base's own id for it, and `trained` the format of one of our adapters."""
    if trained == {} and place.is_dir():  # from before formats, when it was always this one file
        place = place / TOKENIZER_FILE
    if form is None:
        settings = trained or {}
        limit, suffix = settings.get("max_tokens", _NO_LIMIT), settings.get("suffix", "")
        form = ClassifyFormat(load_tokenizer(place), limit, suffix)
        require_same_format(settings, form)
    choices = (padding, form.tokenizer.pad_token_id, form.tokenizer.eos_token_id, 0)
    chosen = next(choice for choice in choices if choice is not None)
    return Encoder(form, identify_tokenizer(place), chosen)


def require_same_format(trained: Mapping[str, Any], form: Format) -> None:
    """An adapter that notes no format was trained to classify whole texts, with no suffix."""
    now = form.describe()
    if not trained:
        trained = now | {"task": "classify", "suffix": ""}
    if changes := list(differences("", "", flatten(trained), flatten(now))):
        lines = (
            f"\n    {change.name}: trained with {change.expected!r:.80}, given {change.found!r:.80}"
            for change in changes
        )
        raise AdapterRefused(f"adapter refused: its rows had another format{''.join(lines)}")
