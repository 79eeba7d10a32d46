"""Stand-ins for your own files, with no download: a tiny random base, and two files of rows."""

import json
import unicodedata
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def main() -> None:
    letters = [chr(point) for point in range(0x41, 0x180) if chr(point).isalpha()]
    rows = [
        {"text": unicodedata.name(letter), "label": int(letter.isupper())} for letter in letters
    ]
    held_out = rows[::5]
    for name, part in {"train": [r for r in rows if r not in held_out], "test": held_out}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))

    words = ["<pad>", "<unknown>", *sorted({word for row in rows for word in row["text"].split()})]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained("base")
    torch.manual_seed(0)
    shapes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(words), num_hidden_layers=2, pad_token_id=0, **shapes)
    LlamaForCausalLM(config).bfloat16().save_pretrained("base")


if __name__ == "__main__":
    main()
