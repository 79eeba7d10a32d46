"""Tokenizers and their chat templates. The tiny base gets one trained on the train split."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from harness.config import TINY_VOCABULARY
from harness.errors import UsageError
from harness.identity.base import TOKENIZER_FILES, VOCABULARIES, digest_tokenizer
from harness.identity.files import digest_file, read_limited

PAD, END = "<pad>", "<end>"
TOKENIZER_FILE, TEMPLATE_FILE = "tokenizer.json", "chat_template.jinja"
_TEXTS_AT_ONCE = 4096
_MAX_TEMPLATE_BYTES = 1 << 20
# Some templates print today's date, and the same rows would give other tokens tomorrow.
FIXED_DATE = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f" | replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "YymdbBaAHMS")
    + " }}{% endmacro %}"
)


def train_tokenizer(texts: Iterable[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY_VOCABULARY,
        special_tokens=[PAD, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    # The heads read the last token, so every row ends in the same one.
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {END}", special_tokens=[(END, tokenizer.token_to_id(END))]
    )
    return tokenizer


def tiny_tokenizer(texts: Iterable[str]) -> Any:
    """As `load_tokenizer` would give the one that the data stage trains on these texts."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, TOKENIZER_FILE)
        train_tokenizer(texts).save(str(file))
        return load_tokenizer(file)


def has_tokenizer(place: Path) -> bool:
    return place.is_file() or any((place / name).is_file() for name in VOCABULARIES)


def identify_tokenizer(place: Path) -> str:
    return digest_file(place) if place.is_file() else digest_tokenizer(place)


def load_tokenizer(place: Path, *, remote_code: bool = False) -> Any:
    """transformers' tokenizer, from a model's folder or from a lone tokenizer.json."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # transformers would make up an empty one from the config.
    if not has_tokenizer(place):
        raise UsageError(f"there is no tokenizer in {place}: save it there with save_pretrained")
    try:
        if not place.is_file():
            return AutoTokenizer.from_pretrained(place, trust_remote_code=remote_code)
        bare = Tokenizer.from_file(str(place))
        ending = {} if bare.token_to_id(END) is None else {"eos_token": END}
        return PreTrainedTokenizerFast(tokenizer_object=bare, **ending)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UsageError(f"cannot load the tokenizer at {place}: {error}") from error


def save_tokenizer(tokenizer: Any, source: Path, folder: Path, template: str | None) -> None:
    """So that `AutoTokenizer` finds it in `folder`, with `template` if there is one.

    The files of `source` keep their bytes, and so their digest, wherever that gives the same
    tokenizer. It may not: transformers also consults the model's config.json to choose a class.
    """
    for name in TOKENIZER_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    if source.is_file() or not _loads_as(folder, tokenizer):
        tokenizer.init_kwargs["local_files_only"] = False  # or HF_HUB_OFFLINE would show in it
        tokenizer.save_pretrained(folder)
    if source.is_file():
        shutil.copyfile(source, folder / TOKENIZER_FILE)
    if template not in (None, tokenizer.chat_template):
        (folder / TEMPLATE_FILE).write_bytes(str(template).encode())


def _loads_as(folder: Path, tokenizer: Any) -> bool:
    def traits(one: Any) -> tuple[Any, ...]:
        backend = getattr(one, "backend_tokenizer", None)
        return type(one), one.special_tokens_map, one.chat_template, backend and backend.to_str()

    try:
        return traits(load_tokenizer(folder)) == traits(tokenizer)
    except UsageError:
        return False


def decode_exactly(tokenizer: Any, tokens: Sequence[int]) -> str:
    return tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def open_ended(tokenizer: Any, texts: Sequence[str]) -> Iterator[list[int]]:
    """Texts that go on: each has the tokenizer's opening token, if any, and no closing one."""
    encoded = tokenizer(list(texts), return_special_tokens_mask=True, verbose=False)
    for tokens, added in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
        least = int(tokens[:1] == [tokenizer.bos_token_id])  # all that an empty text has
        yield tokens[: max((i + 1 for i, mark in enumerate(added) if not mark), default=least)]


def tokenize(tokenizer: Any, texts: Sequence[str], *, special: bool) -> Iterator[list[int]]:
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        yield from tokenizer(
            list(texts[start : start + _TEXTS_AT_ONCE]),
            add_special_tokens=special,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]


def tokenize_in_pieces(tokenizer: Any, texts: Sequence[str], boundary: str) -> Iterator[list[int]]:
    """As `tokenize` does with no special tokens, given a text from `boundary_text`.

    A piece that recurs, as a system prompt and a chat's earlier turns do, is tokenized once.
    """

    def pieces(text: str) -> list[str]:
        first, *rest = text.split(boundary)
        return [first, *[boundary + piece for piece in rest]]

    distinct = list(dict.fromkeys(chain.from_iterable(map(pieces, texts))))
    known = dict(zip(distinct, tokenize(tokenizer, distinct, special=False), strict=True))
    for text in texts:
        tokens = []
        for piece in pieces(text):
            tokens += known[piece]
        yield tokens


def boundary_text(tokenizer: Any, token_id: int) -> str:
    """The token's text, if cutting any text just before it changes no token. Otherwise empty."""
    others = dict(tokenizer.added_tokens_decoder)
    token = others.pop(token_id, None)
    if not (token and tokenizer.is_fast) or tokenizer.split_special_tokens:
        return ""
    text = token.content
    beginnings = tuple(text[:end] for end in range(1, len(text)))
    is_contested = any(
        other.single_word or text in other.content or other.content.endswith(beginnings)
        for other in others.values()
    )
    return "" if is_contested or token.single_word or token.normalized or token.lstrip else text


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
