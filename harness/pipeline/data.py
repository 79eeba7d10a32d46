"""Split the examples, and train a tokenizer on the train split."""

from attrs import frozen

from harness.config import Data, Model
from harness.data.examples import class_names, digest_rows, write_examples
from harness.data.tokens import train_tokenizer
from harness.data.unicode import unicode_splits
from harness.receipts.named import data_files
from harness.receipts.recording import stage


@frozen
class Config:
    data: Data
    model: Model


def main() -> None:
    with stage(
        Config, packages=["tokenizers"], outside=lambda config: data_files(config.data)
    ) as run:
        splits = unicode_splits(run.config.data.labels)
        for name, examples in splits.items():
            write_examples(run.output(f"artifacts/data/{name}.jsonl"), examples)
        tokenizer = train_tokenizer(example.text for example in splits["train"])
        tokenizer.save(str(run.output("artifacts/data/tokenizer.json")))
        run.report(
            splits={
                name: {"rows": len(examples), "digest": digest_rows(examples)}
                for name, examples in splits.items()
            },
            classes={head: len(names) for head, names in class_names(splits["train"]).items()},
            vocabulary=tokenizer.get_vocab_size(),
        )
