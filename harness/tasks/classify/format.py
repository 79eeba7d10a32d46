"""A text and a suffix become tokens, and the heads read the last one."""

from array import array
from collections.abc import Sequence
from typing import Any

from attrs import frozen

from harness.data.rows import MISSING, Encoded, Row
from harness.data.tokens import tokenize
from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.identity.note import Note
from harness.tasks.classify.examples import LabelledText, class_names, majority_labels
from harness.tasks.interface import ReadmeParts

_SUMMARY = """\
It classifies a text with the linear heads in `heads.safetensors`. **PEFT does not load that file.**
`AutoModelForSequenceClassification` would put a random head in their place, and predict noise."""
_IMPORTS = "import json\nfrom pathlib import Path\n\nimport safetensors.torch\n"
_LINES = """\
note = json.loads(Path(ADAPTER, "harness.json").read_bytes())
heads = safetensors.torch.load_file(Path(ADAPTER, "heads.safetensors"))

suffix = tokenizer.encode(note["format"]["suffix"], add_special_tokens=False)
room = note["format"]["max_tokens"] - len(suffix)
tokens = tokenizer.encode(TEXT, truncation=True, max_length=room) + suffix
with torch.no_grad():
    last = model.base_model(torch.tensor([tokens])).last_hidden_state[0, -1].float()
answer = {
    head: classes[(heads[f"heads.{head}.weight"] @ last + heads[f"heads.{head}.bias"]).argmax()]
    for head, classes in note["labels"].items()
}
"""


@frozen
class ClassifyFormat:
    tokenizer: Any
    max_tokens: int
    suffix: str = ""
    chat_template = None

    def encode(self, examples: Sequence[LabelledText], note: Note | None = None) -> Encoded:
        """A label that is not among the classes is MISSING here, and can never be predicted."""
        classes = note.labels if note else {}
        indices: dict[str, dict[str | None, int]] = {
            head: {name: index for index, name in enumerate(names)}
            for head, names in classes.items()
        }
        (suffix,) = tokenize(self.tokenizer, [self.suffix], special=False)
        room, special = self.max_tokens - len(suffix), set(self.tokenizer.all_special_ids)
        if room < 2:
            raise UsageError(f"data.suffix has {len(suffix)} tokens: raise data.max_tokens")
        rows, truncated = [], 0
        texts = tokenize(self.tokenizer, [example.text for example in examples], special=True)
        for example, tokens in zip(examples, texts, strict=True):
            if not tokens:
                raise UsageError(f"row {example.id} has no tokens: is this the base's tokenizer?")
            if len(tokens) > room:
                ending = tokens[-1:] if tokens[-1] in special else []
                tokens, truncated = tokens[: room - len(ending)] + ending, truncated + 1
            labels = {head: indices[head].get(example.labels[head], MISSING) for head in classes}
            rows.append(Row(array("i", tokens + suffix), labels))
        return Encoded(rows, truncated)

    def describe(self) -> dict[str, Any]:
        (sample,) = self.encode([LabelledText("sample", "Some text, 123.", {})]).rows
        return {
            "task": "classify",
            "max_tokens": self.max_tokens,
            "suffix": self.suffix,
            "loss_mask": "the last token",
            "sample_tokens": digest_value(list(sample.tokens)),
        }

    def make_note(self, examples: Sequence[LabelledText]) -> Note:
        return Note(self.describe(), class_names(examples), majority_labels(examples))

    def results(self) -> dict[str, Any]:
        return {}

    def readme(self, note: Note) -> ReadmeParts:
        return ReadmeParts(_SUMMARY, _IMPORTS, _LINES)
