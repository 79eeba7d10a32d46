"""Receipts to bytes and back. A receipt that is read is untrusted input."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

import cattrs

from harness.errors import HarnessError, UsageError
from harness.identity.canonical import digest_value, jsonable
from harness.identity.files import unreadable, write_atomically
from harness.receipts.receipt import PREDICATE_TYPE, STATEMENT_TYPE, Inputs, Receipt


class ReceiptAltered(HarnessError):
    """A receipt that reads well, but whose content is not what its id was computed from."""

    def __init__(self, origin: str, recorded: str, computed: str) -> None:
        super().__init__(f"{origin} was changed after it was written: its id no longer matches")
        self.recorded, self.computed = recorded, computed


def encode(receipt: Receipt) -> bytes:
    text = json.dumps(jsonable(receipt.statement()), indent=2, sort_keys=True, ensure_ascii=False)
    return f"{text}\n".encode()


def write_receipt(path: Path, receipt: Receipt) -> None:
    write_atomically(path, encode(receipt))


def read_receipt(path: Path) -> Receipt:
    try:
        return decode(path.read_bytes(), f"{path.parent.name}/{path.name}")
    except OSError as error:
        raise unreadable(path, error) from error


def decode(content: bytes, origin: str) -> Receipt:
    try:
        statement = json.loads(content, object_pairs_hook=_without_duplicates)
        if (statement["_type"], statement["predicateType"]) != (STATEMENT_TYPE, PREDICATE_TYPE):
            raise ValueError(f"its type is {statement['predicateType']!r}, not {PREDICATE_TYPE}")
        recorded = statement["predicate"].pop("id")
        if (computed := digest_value(statement)) != recorded:
            raise ReceiptAltered(origin, recorded, computed)
        receipt = _structure(statement)
    except (ValueError, KeyError, TypeError, AttributeError, cattrs.BaseValidationError) as error:
        raise UsageError(f"{origin} is not a readable receipt: {error!r}") from error
    if receipt.id != recorded:
        raise ReceiptAltered(origin, recorded, receipt.id)
    return receipt


def _structure(statement: dict[str, Any]) -> Receipt:
    predicate = statement["predicate"]
    inputs = cattrs.structure(predicate["inputs"], Inputs)
    outputs = {
        subject["name"]: subject["digest"] | subject.get("annotations", {})
        for subject in statement["subject"]
    }
    for name in (*outputs, *inputs.sources, *inputs.artifacts):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"the path {name!r} leaves the project")
    return Receipt(predicate["stage"], predicate["verdict"], inputs, outputs, predicate["results"])


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) != len(pairs):
        raise ValueError("a key occurs twice")
    return mapping
