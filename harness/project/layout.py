"""The files by which the bundled stages hand rows and scores on."""

ROWS = "artifacts/data"
"""One out of `data` in an older dvc.yaml. Now `data` and `held_out` each have files in it."""
TRAIN_ROWS, VALIDATION_ROWS, TEST_ROWS = (
    f"{ROWS}/{split}.jsonl" for split in ("train", "validation", "test")
)
VALIDATION_SHARE = f"{ROWS}/validation_share.jsonl"
"""The validation rows that come out of the train file: `train` cannot wait for `held_out`."""
TOKENIZER = f"{ROWS}/tokenizer.json"
ADAPTER, SNAPSHOTS = "artifacts/train/adapter", "artifacts/train/snapshots"
STEPS = "artifacts/train/steps.csv"
CURVE = "artifacts/train/validation.csv"
PREDICTIONS = "artifacts/evaluate/predictions.jsonl"
REFERENCE = "artifacts/evaluate/reference.json"
EXPORT_DEPS = (
    TEST_ROWS,
    ADAPTER,
    PREDICTIONS,
    REFERENCE,
    "receipts/evaluate.json",
)
