"""A tokenizer as GGUF's metadata. llama.cpp has its splitting rules built in, each under a name."""

import json
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from harness.export.source import Source, refuse

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|"
_SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"[^\r\n\p{L}\p{N}]?"
_BYTES = "ByteLevel"
_DATES = ("date_string", "datetime")
"""llama.cpp sets these to today in a template. In training they were undefined."""
_PRE_TOKENIZERS = {
    (_BYTES,): "gpt-2",
    ("Digits", _BYTES): "smollm",
    (_ENDINGS + _WORDS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "llama-bpe",
    (_ENDINGS + _WORDS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + _SPACES,): "qwen2",
    (_ENDINGS + _WORDS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + _SPACES,): "qwen35",
}


def describe_vocabulary(source: Source, writer: Any) -> None:
    tokenizer = source.format.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stored = json.loads(backend.to_str()) if backend else {"model": {"type": "slow"}}
    if (model := stored["model"])["type"] != "BPE":
        refuse("GGUF", f"its tokenizer is a {model['type']} one, and harness writes only BPE")
    names = {number: name for name, number in tokenizer.get_vocab().items()}
    tokens = [
        names.get(number, f"[PAD{number}]") for number in range(source.text_config.vocab_size)
    ]
    types = [TokenType.NORMAL if n in names else TokenType.UNUSED for n in range(len(tokens))]
    for number, added in tokenizer.added_tokens_decoder.items():
        if number < len(types):
            types[number] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    if model.get("byte_fallback"):
        _describe_sentencepiece(tokenizer, model, tokens, types, writer)
        # llama.cpp would add the space after every special token too, and a chat is full of them.
        before = [tokenizer.eos_token] if source.template else []
        pieces = tokenizer.tokenize("".join([*before, "a"]))
        writer.add_add_space_prefix(pieces[len(before)].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_name_pre_tokenizer(stored["pre_tokenizer"]))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _describe_special(source, writer)


def _name_pre_tokenizer(stored: Any) -> str:
    steps = tuple(_steps(stored or {"type": "none"}))
    if steps not in _PRE_TOKENIZERS:
        rules = " then ".join(steps) or "nothing"
        refuse("GGUF", f"its pre-tokenizer is none that harness can name to llama.cpp: {rules}")
    return _PRE_TOKENIZERS[steps]


def _steps(stored: Any) -> Iterator[str]:
    kind = stored["type"]
    if kind == "Sequence":
        for step in stored["pretokenizers"]:
            yield from _steps(step)
    elif kind == _BYTES:
        yield from ["a leading space"] * stored["add_prefix_space"] + [kind] * stored["use_regex"]
    elif kind == "Digits":
        yield kind if stored["individual_digits"] else "runs of digits"
    else:
        yield stored.get("pattern", {}).get("Regex", kind)


def _describe_sentencepiece(
    tokenizer: Any, model: Any, tokens: list[str], types: list[TokenType], writer: Any
) -> None:
    """llama.cpp joins the pair with the highest score first, so a score is a merge's rank."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    for byte in range(256):
        if (number := model["vocab"].get(f"<0x{byte:02X}>")) is not None:
            types[number] = TokenType.BYTE
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)


def _describe_special(source: Source, writer: Any) -> None:
    tokenizer, stops = source.format.tokenizer, source.stops
    plain, whole = (tokenizer.encode("a", add_special_tokens=flag) for flag in (False, True))
    opens, closes = whole[0] != plain[0], whole[-1] != plain[-1]
    if source.template:  # a chat has only the tokens that its template writes
        asked = [{"role": "user", "content": "a"}]
        text = tokenizer.apply_chat_template(asked, chat_template=source.template, tokenize=False)
        opens, closes = opens and text.startswith(tokenizer.decode(whole[:1])), False
        unset = (f"{{% set {x} = undefined %}}" for x in _DATES if x in source.template)
        writer.add_chat_template("".join(unset) + source.template)
    writer.add_add_bos_token(opens)
    writer.add_add_eos_token(closes)
    # Left unset, these would be llama.cpp's defaults, which are ordinary tokens here.
    opening = whole[0] if opens else tokenizer.bos_token_id
    writer.add_bos_token_id(stops[0] if opening is None else opening)
    # A template's `eos_token` is the first of these, so that one must be the tokenizer's own.
    if "eos_token" in (source.template or "") or closes:
        stops = sorted(stops, key=lambda token: token != tokenizer.eos_token_id)
    for add, token in zip(("eos", "eot", "eom"), stops, strict=False):
        getattr(writer, f"add_{add}_token_id")(token)
