"""Find the tokenizer that goes with an adapter, identify it, and encode texts with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.data.tokens import encode, load_tokenizer
from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.files import digest_file

_FAST = "tokenizer.json"
_VOCABULARIES = (_FAST, "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
_COMPANIONS = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


@frozen
class Encoder:
    _tokenizer: Any
    """A bare `tokenizers` one for a lone file, and transformers' for a folder."""
    digest: str
    padding: int

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if callable(self._tokenizer):
            return self._tokenizer(list(texts), verbose=False)["input_ids"]
        return encode(self._tokenizer, texts)

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        rows = [list(getattr(row, "ids", row)) for row in encoded]
        if not all(rows) or len(set(map(tuple, rows))) < len(rows):
            raise UsageError("the tokenizer does not tell all of the labels apart")
        return rows


def find_tokenizer(base: Path, adapter: Path, given: Path | None) -> Path:
    """One saved with the adapter comes before the base's, as training may have changed it."""
    for place in [given] if given else [adapter, base]:
        if place.is_file() or any((place / name).is_file() for name in _VOCABULARIES):
            return place
    where = f"at {given}" if given else f"in {adapter} or {base}"
    raise UsageError(f"there is no tokenizer {where}: name its file or folder with --tokenizer")


def load_encoder(place: Path, padding: int | None, *, bare: bool) -> Encoder:
    """`padding` is the base's own id for it. harness's heads were trained on a `bare` one."""
    try:
        if bare or place.is_file():
            file = place if place.is_file() else place / _FAST
            tokenizer = load_tokenizer(file)
            tokenizer.no_padding()
            return Encoder(tokenizer, digest_file(file), padding or 0)
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UsageError(f"cannot load the tokenizer at {place}: {error}") from error
    files = [place / name for name in (*_VOCABULARIES, *_COMPANIONS)]
    digest = digest_value({file.name: digest_file(file) for file in files if file.is_file()})
    choices = (padding, loaded.pad_token_id, loaded.eos_token_id, 0)
    return Encoder(loaded, digest, next(choice for choice in choices if choice is not None))
