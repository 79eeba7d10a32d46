"""Receipts to bytes and back. A receipt that is read is untrusted input."""

import functools
import json
import re
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar, get_args, get_origin

import cattrs

from harness.errors import HarnessError, UsageError
from harness.identity.canonical import digest_parsed, jsonable
from harness.identity.files import read_limited, require_size, write_atomically
from harness.identity.strict_json import load_object
from harness.receipts.receipt import PREDICATE_TYPE, RESULTS_SUBJECT, STATEMENT_TYPE, Receipt

T = TypeVar("T")
MAX_RECEIPT_BYTES = 16 << 20
_CONTAINERS: tuple[Any, ...] = (list, dict)


class _Declaration(TypedDict, total=False):
    by: str
    cmd: str
    imports: str
    wdir: str
    stdout: str
    deps: list[str]
    outs: list[str]
    ignored: list[str]
    ignored_metrics: list[str]
    metrics: list[str]


class _Inputs(TypedDict):
    command: list[str]
    sources: dict[str, Any]
    params: dict[str, Any]
    config: dict[str, Any]
    artifacts: dict[str, Any]
    runtime: dict[str, Any]
    upstream: dict[str, Any]
    declaration: NotRequired[_Declaration]


class _Predicate(TypedDict):
    stage: str
    verdict: str
    inputs: _Inputs
    results: dict[str, Any]
    input_id: str
    id: str
    dvc: NotRequired[dict[str, Any]]
    omitted: NotRequired[dict[str, Any]]


class _Subject(TypedDict):
    name: str
    digest: dict[str, Any]
    annotations: NotRequired[dict[str, Any]]


class _Statement(TypedDict):
    """The shape that is required before the id is checked, so that an edit within it is told."""

    _type: str
    predicateType: str
    subject: list[_Subject]
    predicate: _Predicate


class ReceiptAltered(HarnessError):
    """A receipt that reads well, but whose content is not what its id was computed from."""

    def __init__(self, origin: str, recorded: str, computed: str) -> None:
        super().__init__(f"{origin} was changed after it was written: its id no longer matches")
        self.recorded, self.computed = recorded, computed


def encode(receipt: Receipt) -> bytes:
    statement = receipt.statement()
    statement["predicate"]["id"] = receipt.id
    text = json.dumps(jsonable(statement), indent=2, sort_keys=True, ensure_ascii=False)
    return f"{text}\n".encode()


def write_receipt(path: Path, receipt: Receipt) -> None:
    content = encode(receipt)
    decode(content, f"the receipt of {receipt.stage}")  # never write what could not be read
    write_atomically(path, content)


def read_receipt(path: Path) -> Receipt:
    return decode(read_limited(path, MAX_RECEIPT_BYTES), f"{path.parent.name}/{path.name}")


def decode(content: bytes, origin: str) -> Receipt:
    require_size(origin, len(content), MAX_RECEIPT_BYTES)
    stored = load_object(content, origin)
    _require_version(stored, origin)
    try:
        statement = _structure(stored, _Statement)
        _require_safe_names(statement)
        recorded = stored["predicate"].pop("id")
        if (computed := digest_parsed(stored)) != recorded:
            raise ReceiptAltered(origin, recorded, computed)
        receipt = _to_receipt(statement)
    except UsageError as error:
        raise UsageError(f"{origin} is not a valid receipt: {error}") from error
    predicate = statement["predicate"]
    if (input_id := digest_parsed(predicate["inputs"])) != predicate["input_id"]:
        raise ReceiptAltered(origin, predicate["input_id"], input_id)
    vars(receipt).update(id=recorded, input_id=input_id)
    return receipt


def is_stage_name(name: str) -> bool:
    return bool(re.fullmatch(r"[^/\\\0]{1,200}", name))


def _require_version(statement: dict[str, Any], origin: str) -> None:
    for key, known in (("_type", STATEMENT_TYPE), ("predicateType", PREDICATE_TYPE)):
        found = statement.get(key)
        if found == known:
            continue
        if isinstance(found, str) and found.startswith(known.removesuffix("1")):
            raise UsageError(f"{origin} is of another version, {found!r}: upgrade harness")
        raise UsageError(f"{origin} is not a receipt: its {key} is {found!r:.80}, not {known}")


def _require_safe_names(statement: _Statement) -> None:
    """Whatever the id says, no name may lead a reader out of the project."""
    predicate = statement["predicate"]
    inputs = predicate["inputs"]
    declared = inputs.get("declaration", {})
    paths = [subject["name"] for subject in statement["subject"]]
    paths += [*inputs["sources"], *inputs["artifacts"], *predicate.get("dvc", ())]
    paths += [*declared.get("deps", ()), *declared.get("outs", ()), *declared.get("metrics", ())]
    paths += [declared.get("wdir", "."), declared.get("stdout", ".")]
    # Joined, they look unsafe if any one is, so most receipts need one look and not hundreds.
    joined = f"/{'/'.join(paths)}/"
    for path in paths if "//" in joined or "\0" in joined or "/../" in joined else ():
        if not path or path[0] == "/" or "\0" in path or "/../" in f"/{path}/":
            raise UsageError(f"the path {path!r} leaves the project")
    for stage in (predicate["stage"], *inputs["upstream"]):
        _require(is_stage_name(stage), f"{stage!r} is no stage name: it leaves receipts/")


def _to_receipt(statement: _Statement) -> Receipt:
    predicate, outputs = statement["predicate"], {}
    _require(predicate["verdict"] in ("pass", "fail"), "its verdict is neither pass nor fail")
    for name, digests in predicate["inputs"]["artifacts"].items():
        known = isinstance(digests, dict) and (
            digests.get("outside") is True or isinstance(digests.get("sha256"), str)
        )
        _require(known, f"the input {name!r} has no sha256")
    for subject in statement["subject"]:
        name, digest = subject["name"], subject["digest"]
        _require(name not in outputs, f"the subject {name!r} occurs twice")
        _require([*digest] == ["sha256"], f"the digest of {name!r} is not a sha256 alone")
        outputs[name] = subject.get("annotations", {}) | digest
    _require(bool(outputs), "it has no subject")
    if unknown := predicate.get("omitted", {}).keys() - {"code", "files", "metrics"}:
        raise UsageError(f"omitted {_unknown(unknown)}")
    fields = {key: value for key, value in predicate.items() if key not in ("id", "input_id")}
    receipt = _structure(fields | {"outputs": outputs}, Receipt)
    receipt.outputs.pop(RESULTS_SUBJECT, None)
    return receipt


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise UsageError(problem)


def _structure(value: Any, kind: type[T]) -> T:
    try:
        return _STRICT.structure(value, kind)
    except cattrs.BaseValidationError as error:
        found = (text.rpartition(" @ ") for text in cattrs.transform_error(error, "", _describe))
        problems = (f"{path.lstrip('.') or 'it'} {problem}" for problem, _, path in found)
        raise UsageError("; ".join(problems)) from None


def _describe(error: BaseException, _: Any) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        return _unknown(error.extra_fields)
    return "is missing" if isinstance(error, KeyError) else f"has the wrong type: {error}"


def _unknown(names: set[str]) -> str:
    return f"has the unknown field {min(names)!r}; a later harness may read it"


def _structure_exactly(value: Any, kind: Any) -> Any:
    """cattrs's own hooks would coerce, and would collect an error for each of a million items."""
    if type(value) is kind:
        return value
    expected, item = _container_and_item(kind)
    if type(value) is not expected:
        raise TypeError(f"expected {expected.__name__}, found {value!r:.80}")
    if item is Any:
        return value
    if item is str and {*map(type, value if expected is list else value.values())} <= {str}:
        return value
    structure = _STRICT.get_structure_hook(item)
    if expected is list:
        return [structure(one, item) for one in value]
    return {key: structure(one, item) for key, one in value.items()}


@functools.cache
def _container_and_item(kind: Any) -> tuple[Any, Any]:
    return get_origin(kind) or kind, (get_args(kind) or [None])[-1]


_STRICT = cattrs.Converter(forbid_extra_keys=True)
_STRICT.register_structure_hook(str, _structure_exactly)
_STRICT.register_structure_hook_func(lambda t: get_origin(t) in _CONTAINERS, _structure_exactly)
