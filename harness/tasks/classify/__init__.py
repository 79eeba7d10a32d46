"""Classify a text, with a linear head for each column of labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.config import Data
from harness.data.splits import Splits, make_splits
from harness.errors import UsageError
from harness.identity.note import Note
from harness.tasks.classify import examples
from harness.tasks.classify.format import ClassifyFormat
from harness.tasks.classify.unicode import unicode_splits
from harness.tasks.interface import Task

if TYPE_CHECKING:
    from harness.models.heads import Head


class Classify(Task):
    example_type = examples.LabelledText
    uses_output_layer = False

    def read(self, path: Path, data: Data) -> list[examples.LabelledText]:
        return examples.read_labelled(
            path,
            data.text,
            data.labels,
            encoding=data.encoding,
            named_by="data.text and data.labels",
        )

    def make_format(self, data: Data, tokenizer: Any, template_file: Path | None) -> ClassifyFormat:
        return ClassifyFormat(tokenizer, data.max_tokens, data.suffix)

    def make_head(self, model: Any, note: Note) -> "Head":
        from harness.models.heads import Heads

        return Heads.on(model, {head: len(names) for head, names in note.labels.items()})

    def load_splits(self, data: Data, files: Mapping[str, Path]) -> Splits:
        built_in = {} if "train" in files else unicode_splits(data.labels)
        splits = make_splits(
            data, built_in | {name: self.read(files[name], data) for name in files}
        )
        for name, rows in splits.items():
            _require_labels(name, rows)
        return splits

    def describe_splits(self, splits: Splits, data: Data) -> dict[str, Any]:
        train, classes = splits["train"], examples.class_names(splits["train"])
        held_out = {name: rows for name, rows in splits.items() if rows and name != "train"}
        return {
            "classes": {head: len(names) for head, names in classes.items()},
            "alike_labels": {head: examples.find_alike(names) for head, names in classes.items()},
            "unseen_labels": {
                name: examples.count_unseen(train, splits[name]) for name in held_out
            },
        }


def _require_labels(split: str, rows: list[examples.LabelledText]) -> None:
    for head, counts in examples.count_labels(rows).items():
        if not counts:
            raise UsageError(f"data.labels: no {split} row has a label in {head!r}")
        if split == "train" and len(counts) == 1:
            raise UsageError(
                f"data.labels: the only label of {head!r} in the train rows is {min(counts)!r}, "
                "so there is nothing to learn (an empty cell is a missing label, not a class)"
            )
