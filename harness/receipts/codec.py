"""Receipts to bytes and back. A receipt that is read is untrusted input."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, UsageError
from harness.identity.canonical import digest_parsed, jsonable
from harness.identity.files import read_limited, require_size, write_atomically
from harness.identity.strict_json import load_object
from harness.receipts.receipt import (
    PREDICATE_TYPE,
    RESULTS_SUBJECT,
    STATEMENT_TYPE,
    Digests,
    Inputs,
    Receipt,
)

MAX_RECEIPT_BYTES = 16 << 20

_STATEMENT = {"_type": str, "predicateType": str, "subject": list, "predicate": dict}
_PREDICATE = {"stage": str, "verdict": str, "inputs": dict, "results": dict, "input_id": str}
_OPTIONAL = {"dvc": dict, "omitted": dict}
_OMITTED = {"code": list, "files": list, "metrics": list}
_INPUTS = {"command": list} | dict.fromkeys(
    ("sources", "params", "config", "artifacts", "runtime", "upstream", "declaration"), dict
)
_SUBJECT = {"name": str, "digest": dict, "annotations": dict}
_DECLARATION = dict.fromkeys(("by", "cmd", "imports", "wdir", "stdout"), str) | dict.fromkeys(
    ("deps", "outs", "ignored", "ignored_metrics", "metrics"), list
)
_STAGE_NAME = re.compile(r"[^/\\\0]{1,200}")


class ReceiptAltered(HarnessError):
    """A receipt that reads well, but whose content is not what its id was computed from."""

    def __init__(self, origin: str, recorded: str, computed: str) -> None:
        super().__init__(f"{origin} was changed after it was written: its id no longer matches")
        self.recorded, self.computed = recorded, computed


class _Malformed(ValueError):
    pass


def encode(receipt: Receipt) -> bytes:
    text = json.dumps(jsonable(receipt.statement()), indent=2, sort_keys=True, ensure_ascii=False)
    return f"{text}\n".encode()


def write_receipt(path: Path, receipt: Receipt) -> None:
    content = encode(receipt)
    decode(content, f"the receipt of {receipt.stage}")  # never write what could not be read
    write_atomically(path, content)


def read_receipt(path: Path) -> Receipt:
    return decode(read_limited(path, MAX_RECEIPT_BYTES), f"{path.parent.name}/{path.name}")


def decode(content: bytes, origin: str) -> Receipt:
    require_size(origin, len(content), MAX_RECEIPT_BYTES)
    statement = load_object(content, origin)
    _require_version(statement, origin)
    try:
        _require_fields(statement, _STATEMENT, "the statement")
        recorded = statement["predicate"].pop("id", None)
        _require(isinstance(recorded, str), "it has no id")
        _require_safe_names(statement)
        if (computed := digest_parsed(statement)) != recorded:
            raise ReceiptAltered(origin, recorded, computed)
        receipt = _structure(statement)
    except (_Malformed, UsageError) as error:
        raise UsageError(f"{origin} is not a valid receipt: {error}") from error
    predicate = statement["predicate"]
    if (input_id := digest_parsed(predicate["inputs"])) != predicate["input_id"]:
        raise ReceiptAltered(origin, predicate["input_id"], input_id)
    vars(receipt).update(id=recorded, input_id=input_id)
    return receipt


def is_stage_name(name: str) -> bool:
    return bool(_STAGE_NAME.fullmatch(name))


def _require_version(statement: dict[str, Any], origin: str) -> None:
    for key, known in (("_type", STATEMENT_TYPE), ("predicateType", PREDICATE_TYPE)):
        found = statement.get(key)
        if found == known:
            continue
        if isinstance(found, str) and found.startswith(known.removesuffix("1")):
            raise UsageError(f"{origin} is of another version, {found!r}: upgrade harness")
        raise UsageError(f"{origin} is not a receipt: its {key} is {found!r:.80}, not {known}")


def _require_safe_names(statement: dict[str, Any]) -> None:
    """Whatever the id says, no name may lead a reader out of the project."""
    predicate = statement["predicate"]
    _require_fields(predicate, _PREDICATE | _OPTIONAL, "predicate", optional=_OPTIONAL)
    inputs = predicate["inputs"]
    _require_fields(inputs, _INPUTS, "inputs", optional=("declaration",))
    declaration = inputs.get("declaration", {})
    _require_fields(declaration, _DECLARATION, "declaration", optional=_DECLARATION)
    for subject in statement["subject"]:
        _require_fields(subject, _SUBJECT, "a subject", optional=("annotations",))
    paths = [subject["name"] for subject in statement["subject"]]
    paths += [*inputs["sources"], *inputs["artifacts"]]
    paths += [*declaration.get("deps", ()), *declaration.get("outs", ())]
    paths += [*predicate.get("dvc", ()), *declaration.get("metrics", ())]
    paths += [declaration[key] for key in ("wdir", "stdout") if key in declaration]
    patterns = [*declaration.get("ignored", ()), *declaration.get("ignored_metrics", ())]
    _require_text([*paths, *patterns, *inputs["command"]], "a name")
    for path in paths:
        if not path or path[0] == "/" or "\0" in path or (".." in path and "/../" in f"/{path}/"):
            raise _Malformed(f"the path {path!r} leaves the project")
    for stage in (predicate["stage"], *inputs["upstream"]):
        _require(is_stage_name(stage), f"{stage!r} is no stage name: it leaves receipts/")


def _structure(statement: dict[str, Any]) -> Receipt:
    predicate = statement["predicate"]
    inputs = Inputs(**predicate["inputs"])
    _require(predicate["verdict"] in ("pass", "fail"), "its verdict is neither pass nor fail")
    _require_text([*inputs.sources.values(), *inputs.upstream.values()], "a digest")
    for name, digests in inputs.artifacts.items():
        known = isinstance(digests, dict) and (
            digests.get("outside") is True or isinstance(digests.get("sha256"), str)
        )
        _require(known, f"the input {name!r} has no sha256")
    outputs = {subject["name"]: _digests(subject) for subject in statement["subject"]}
    _require(bool(outputs), "it has no subject")
    _require(len(outputs) == len(statement["subject"]), "a subject occurs twice")
    outputs.pop(RESULTS_SUBJECT, None)
    dvc, omitted = (predicate.get(key, {}) for key in _OPTIONAL)
    _require_fields(omitted, _OMITTED, "omitted", optional=_OMITTED)
    _require_text(
        [*dvc.values(), *(name for names in omitted.values() for name in names)], "a name"
    )
    stage, verdict, results = (predicate[key] for key in ("stage", "verdict", "results"))
    return Receipt(stage, verdict, inputs, outputs, results, dvc, omitted)


def _digests(subject: dict[str, Any]) -> Digests:
    _require_fields(subject["digest"], {"sha256": str}, "a subject's digest")
    digests = subject.get("annotations", {}) | subject["digest"]
    _require_text(digests.values(), "an annotation")
    return digests


def _require_fields(
    value: Any, fields: dict[str, Any], what: str, optional: Collection[str] = ()
) -> None:
    _require(isinstance(value, dict), f"{what} is not an object")
    for name, item in value.items():
        if name not in fields:
            raise _Malformed(f"{what} has the unknown field {name!r}; a later harness may read it")
        if type(item) is not fields[name]:
            raise _Malformed(f"{name} in {what} has the wrong type")
    if len(value) < len(fields) and (missing := fields.keys() - value.keys() - {*optional}):
        raise _Malformed(f"{what} lacks {', '.join(sorted(missing))}")


def _require_text(values: Iterable[Any], what: str) -> None:
    _require(set(map(type, values)) <= {str}, f"{what} is not text")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise _Malformed(problem)
