"""Split the examples, and train a tokenizer on the train split."""

from attrs import frozen

import harness
from harness.config import Data
from harness.data.examples import class_names, digest_rows, write_examples
from harness.data.tokens import train_tokenizer
from harness.data.unicode import unicode_splits


@frozen
class Config:
    data: Data


def main() -> None:
    with harness.stage(Config, packages=["tokenizers"]) as run:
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


if __name__ == "__main__":
    main()
