"""The receipt as an open format, and as untrusted input."""

import json
import re
import sys
from pathlib import Path

import jsonschema
import pytest
from google.protobuf import json_format
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement

from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.receipts.codec import MAX_RECEIPT_BYTES, ReceiptAltered, decode, encode, read_receipt
from harness.receipts.receipt import Inputs, Receipt

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "docs/receipt.schema.json").read_text())
SHA = "ab" * 32
RECEIPT = Receipt(
    "train",
    "pass",
    Inputs(["python"], {"a.py": SHA}, {"lr": 1e-5, "name": "é"}, upstream={"data": SHA}),
    {"out/w": {"sha256": SHA, "weights": SHA}},
    {"loss": float("nan"), "seed": 2**60, "whole": 3.0},
)
TEXT = encode(RECEIPT).decode()


def resigned(edit):
    statement = json.loads(TEXT)
    edit(statement)
    predicate = statement["predicate"]
    del predicate["id"]
    predicate["input_id"] = digest_value(predicate["inputs"])
    predicate["id"] = digest_value(statement)
    return json.dumps(statement).encode()


def require_open_format(content):
    Statement.copy_from_pb(json_format.Parse(content, statement_pb2.Statement())).validate()
    jsonschema.validate(json.loads(content)["predicate"], SCHEMA)


def test_in_toto_and_the_schema_accept_every_receipt(toy, empty_python):
    toy.harness("run", "--name", "failed", "--", "false")
    toy.harness("run", "--name", "wrapped", "--input", sys.executable, "--", "true")
    shipped = [*ROOT.glob("receipts/**/*.json"), *ROOT.glob("examples/**/receipts/*.json")]
    made = list(toy.root.glob("receipts/*.json"))
    assert len(made) == 6
    for path in (*made, *shipped):
        require_open_format(path.read_bytes())
        assert encode(read_receipt(path)) == path.read_bytes()


def test_the_schema_refuses_what_the_codec_refuses():
    wrong = json.loads(resigned(lambda s: s["predicate"].update(verdict="maybe")))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(wrong["predicate"], SCHEMA)


def test_the_documented_recipe_recomputes_an_id_without_our_code(bare):
    manual = (ROOT / "docs/reference/receipts.md").read_text()
    (recipe,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(recipe.splitlines()) <= 10
    assert "harness" not in recipe
    bare.write("r.json", TEXT)
    assert bare.call(sys.executable, "-c", recipe, "r.json").out.strip() == RECEIPT.id
    bare.edit("r.json", '"pass"', '"fail"')
    assert bare.call(sys.executable, "-c", recipe, "r.json", check=False).code == 1


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), indent="\t").encode(),
        TEXT.replace("3.0", "3").replace("1e-05", "0.00001").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "tabs", "numbers"],
)
def test_a_receipt_that_was_saved_again_is_the_same_receipt(content):
    assert decode(content, "r").id == RECEIPT.id


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT[: len(TEXT) // 2], "is truncated"),
        ("", "is empty"),
        (TEXT.replace('  "predicate"', '<<<<<<< HEAD\n  "predicate"'), "merge-conflict"),
        (TEXT.replace('"verdict"', '"verdict": "fail", "verdict"'), "duplicate key 'verdict'"),
        (TEXT.replace("receipt:v1", "receipt:v2"), "another version.*upgrade"),
        ("[]", "not a JSON object"),
        ('{"accuracy": 1}', "not a receipt"),
        (TEXT.replace('"NaN"', "[" * 70 + "]" * 70), "nested more than 64"),
        ("[" * 500_000, "nested more than 64"),
        (TEXT.replace('"é"', '"\\ud800"'), "no canonical JSON form"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_receipt_gets_a_clear_error(content, message):
    with pytest.raises(UsageError, match=message):
        decode(content.encode(), "r")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s["subject"][0].update(name="../secret"), "leaves the project"),
        (lambda s: s["subject"][0].update(name="/etc/hosts"), "leaves the project"),
        (lambda s: s["predicate"]["inputs"].update(sources={"a/../../b": SHA}), "leaves the"),
        (lambda s: s["predicate"]["inputs"].update(sources={"a": SHA, "": SHA}), "leaves the"),
        (lambda s: s["predicate"]["inputs"].update(sources={"a\0": SHA}), "leaves the"),
        (lambda s: s["predicate"]["inputs"].update(declaration={"stdout": ""}), "leaves the"),
        (lambda s: s["predicate"]["inputs"].update(upstream={"../a": SHA}), "no stage name"),
        (lambda s: s["predicate"]["inputs"].update(declaration={"deps": [".."]}), "leaves the"),
        (lambda s: s["predicate"]["inputs"].update(artifacts={"a": 1}), "has no sha256"),
        (lambda s: s["predicate"].update(results=[]), "wrong type"),
        (lambda s: s["predicate"].update(revoked=True), "unknown field 'revoked'"),
        (lambda s: s["predicate"].update(stage=1), "stage has the wrong type: expected str"),
        (lambda s: s["predicate"]["inputs"].update(command="ls"), "command has the wrong type"),
        (lambda s: s["predicate"]["inputs"].update(params=[["a", 1]]), "params has the wrong"),
        (lambda s: s["predicate"]["inputs"].update(sources={"a": 1}), "sources has the wrong"),
        (lambda s: s["predicate"]["inputs"].pop("runtime"), "inputs.runtime is missing"),
        (lambda s: s["predicate"].update(omitted={"rows": []}), "unknown field 'rows'"),
        (lambda s: s["subject"][0]["digest"].update(md5=SHA), "not a sha256 alone"),
        (lambda s: s["predicate"].update(verdict="maybe"), "neither pass nor fail"),
        (lambda s: s["subject"].append(s["subject"][0]), "occurs twice"),
        (lambda s: s["subject"].clear(), "no subject"),
    ],
)
def test_a_matching_id_does_not_make_a_receipt_valid(edit, message):
    with pytest.raises(UsageError, match=message):
        decode(resigned(edit), "r")


def test_any_changed_character_is_refused():
    compact = json.dumps(json.loads(TEXT), separators=(",", ":"))
    for position, character in enumerate(compact):
        changed = compact[:position] + ("1" if character != "1" else "2") + compact[position + 1 :]
        with pytest.raises((UsageError, ReceiptAltered)):
            decode(changed.encode(), "r")


def test_an_oversized_receipt_is_refused_unread(tmp_path):
    with (tmp_path / "r.json").open("wb") as stream:
        stream.truncate(MAX_RECEIPT_BYTES + 1)
    with pytest.raises(UsageError, match="over the limit"):
        read_receipt(tmp_path / "r.json")
