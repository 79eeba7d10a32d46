"""Split the examples, and train a tokenizer on the train split."""

from harness.pipeline.data import main

if __name__ == "__main__":
    main()
