"""What a bundle may not hold, and which of the user's own words it does."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from harness.config import TINY, Data
from harness.config.structuring import unstructure
from harness.errors import HarnessError
from harness.identity.adapter import read_note
from harness.publish.comparing import by_place
from harness.publish.evidence import Evidence
from harness.publish.layout import prediction_files
from harness.receipts.receipt import Receipt
from harness.receipts.redaction import redact
from harness.review.audit.run_details import input_names
from harness.review.scores import is_of_answers, section

_TEXT = (".json", ".jsonl", ".jinja", ".md", ".csv")
# A vocabulary has every common word in it, so it would match any weak password.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json")
_ABSOLUTE = re.compile(r"""(^-\w|^|[\s=,'"]|://)(/+[^/\s]+/|[A-Za-z]:\\|~[\w.-]+/)""")
_A_HOME = r"(?:(?<![\w.-])|(?<=\.\.))/(?:home|Users)/[^/\s]+/"
_BEARER_IN_PROSE = re.compile(r"[Bb]earer (?![\w.~+/=-]{20}|[\w.~+/=-]{6,}\d)")
_JSON_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')
_OUR_STAGE = re.compile(
    r"python -m (stages\.(data|held_out|build|parity|repeat|train|evaluate)|harness\.pipeline\.\w+)"
)
_COLUMNS = ("text", "labels", "prompt", "completion", "messages")
_WORDS = re.compile(rf"(config|params)\.data\.(suffix|{'|'.join(_COLUMNS)})(\.\d+)?")


def require_nothing_private(evidence: Evidence, files: Mapping[str, Path], root: Path) -> None:
    """A file that is cleaned would no longer be the one in the receipt, so this only refuses."""
    for receipt in evidence.ordered:
        for key, text in _settings(receipt).items():
            if _ABSOLUTE.search(text) and not _WORDS.fullmatch(key):
                raise HarnessError(
                    f"refused: the receipt of {receipt.stage} has an absolute path in {key}; "
                    "give that stage a relative one, and run it again"
                )
    places = sorted({str(one) for one in (root, Path.home()) if len(one.parts) > 1})
    here = [rf"(?<![\w-]){re.escape(place)}(?![\w-])" for place in places]
    paths = re.compile("|".join([_A_HOME, *here]))
    for name, path in sorted(files.items()):
        if name.endswith(_TEXT) and name not in _VOCABULARIES:
            for number, what in _private_lines(path.read_text("utf-8", "replace"), name, paths):
                is_rows = name in prediction_files(evidence)
                advice = "pass --no-predictions" if is_rows else "take it out of what wrote that"
                raise HarnessError(f"refused: line {number} of {name} would hold {what}; {advice}")


def _is_ours(receipt: Receipt) -> bool:
    return bool(receipt.export_check or _OUR_STAGE.fullmatch(" ".join(receipt.inputs.command)))


def _settings(receipt: Receipt) -> dict[str, str]:
    """The results of our own stages are left out, for a label may well look like a path."""
    values = receipt.inputs.as_json() | ({} if _is_ours(receipt) else {"results": receipt.results})
    return {key: value for key, value in by_place(values).items() if isinstance(value, str)}


def _private_lines(text: str, name: str, paths: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    lines = text.split("\n")
    if name.endswith((".json", ".jsonl")):
        lines = [_JSON_TEXT.sub(_unescaped, line) if "\\" in line else line for line in lines]
    lines = [_BEARER_IN_PROSE.sub("", line) for line in lines]
    for number, (line, clean) in enumerate(zip(lines, redact(lines), strict=True), 1):
        if line != clean:
            yield number, "what looks like a secret"
        elif paths.search(line):
            yield number, "the path of this project or of a home folder"


def _unescaped(text: re.Match[str]) -> str:
    return f'"{json.loads(text[0])}"'


def users_text(evidence: Evidence, folder: Path, *, predictions: bool) -> dict[str, list[str]]:
    """By kind: the words themselves, or where there are too many, what they are."""
    native, score = evidence.native, evidence.score
    usual, given = unstructure(Data()), section(native.inputs.config, "data")
    data = by_place({key: value for key, value in given.items() if value != usual.get(key)})
    names = [input_names(receipt) for receipt in evidence.ordered]
    found = {
        "labels": [*_labels(evidence), *(x for v in read_note(folder).labels.values() for x in v)],
        "columns": [x for key, x in data.items() if key.partition(".")[0] in _COLUMNS],
        "suffix": [data.get("suffix")],
        "inputs": [x for one in names for role, x in one.items() if role != "revision"],
        "code": [name for receipt in evidence.ordered for name in receipt.inputs.sources],
        "commands": [
            command
            for receipt in evidence.ordered
            if not _OUR_STAGE.fullmatch(command := " ".join(receipt.inputs.command))
        ],
        "own stages": [
            text for one in evidence.ordered if not _is_ours(one) for text in _of_own_stage(one)
        ],
        "template": ["the chat template"] * bool(native.training.format.get("chat_template")),
        "tokenizer": ["pieces of words from the training rows"]
        * (section(native.inputs.config, "model").get("base") == TINY),
        "row ids": score.export_check.flipped.ids if score.export_check else [],
        "predictions": list(_of_predictions(evidence)) if predictions else [],
    }
    return {kind: words for kind, values in found.items() if (words := _distinct(values))}


def _of_own_stage(receipt: Receipt) -> Iterator[str]:
    yield from (*receipt.inputs.artifacts, *receipt.outputs)
    for key, text in _settings(receipt).items():
        if key.startswith(("params.", "config.", "results.")):
            yield text


def _labels(evidence: Evidence) -> Iterator[object]:
    for receipt in evidence.ordered:
        for split in filter(None, (receipt.scoring, receipt.scoring.validation)):
            for score in split.heads.values():
                yield from (*(score.classes or ()), score.majority_label)
        listed = {key: receipt.results.get(key) for key in ("unseen_labels", "alike_labels")}
        yield from by_place(listed).values()


def _of_predictions(evidence: Evidence) -> Iterator[str]:
    native = evidence.native.scoring
    for split, part in (("test", native), ("validation", native.validation)):
        if part and (heads := list(part.heads.values())):
            texts = "answers, expected and written," if is_of_answers(heads[0]) else "labels"
            what = f"ids and {texts}" if heads[0].has_accuracy else "ids"
            yield f"the {what} of {max(score.rows for score in heads):,} {split} rows"


def _distinct(values: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(value for value in values if isinstance(value, str) and value))
