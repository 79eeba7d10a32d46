"""A base, an adapter and rows on disk, and `harness evaluate` run in this process."""

import json
import random
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from harness.cli import main
from tests.adapters.zoo import adapt, base

WORDS = ["<pad>", "<unknown>", *"012", *(f"w{number}" for number in range(56))]
_draw = random.Random(0)
ROWS = [
    (" ".join(_draw.choices(WORDS[5:], k=_draw.randint(1, 9))), _draw.choice("012"))
    for _ in range(24)
]


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def tokens_of(text):
    return torch.tensor([word_tokenizer().encode(text).ids])


def lay_out(place, name, model=None, **config):
    """Gives the command's arguments, relative to `place`."""
    model = model or base(name)
    model.save_pretrained(place / "base")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(), pad_token="<pad>")
    tokenizer.save_pretrained(place / "base")
    adapt(model, place / "adapter", **{"target_modules": "all-linear"} | config)
    (place / "rows.csv").write_text("text,label\n" + "".join(f"{t},{c}\n" for t, c in ROWS))
    return ["--base=base", "--adapter=adapter", "--data=rows.csv"]


@contextmanager
def torch_settings_kept():
    threads, mode = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)


def harness(*arguments):
    """Gives its SystemExit."""
    with (
        torch_settings_kept(),
        patch("sys.argv", ["harness", *arguments]),
        pytest.raises(SystemExit) as caught,
    ):
        main()
    return caught.value


def evaluate(*arguments):
    """Raises the error that the command reported, if it did not pass."""
    ending = harness("evaluate", "--threads=1", *arguments)
    if ending.code:
        assert ending.code == ending.__context__.exit_code
        raise ending.__context__


def results(name="score"):
    return json.loads(Path(f"receipts/{name}.json").read_text())["predicate"]["results"]


def predictions(name="score"):
    lines = Path(f"artifacts/{name}/predictions.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]
