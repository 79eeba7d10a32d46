"""A bundle's list of its files. Like a receipt's, its id shows accidents and not forgery."""

import json
import re
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from harness.config.structuring import structure
from harness.errors import HarnessError, UsageError
from harness.identity.canonical import digest_value
from harness.identity.files import read_limited
from harness.identity.strict_json import load_object
from harness.publish.layout import MANIFEST

SCHEMA = "harness.bundle.v1"


class ManifestChanged(HarnessError):
    """It is not as harness wrote it."""


@frozen
class Manifest:
    score: str
    """The id of the receipt that scored the model in this folder."""
    predictions: bool
    commits: dict[str, str]
    """By a receipt's id. Nothing in a bundle can show that a commit holds the sources."""
    files: dict[str, str]

    def encode(self) -> bytes:
        values = {"schema": SCHEMA, **asdict(self)}
        return encode_json(values | {"id": digest_value(values)})


def encode_json(values: Any) -> bytes:
    return f"{json.dumps(values, indent=2, sort_keys=True)}\n".encode()


def read_manifest(path: Path) -> Manifest:
    try:
        content = read_limited(path)
        values = load_object(content, MANIFEST)
        is_intact = values.pop("id", None) == digest_value(values)
    except UsageError as error:
        raise ManifestChanged(str(error)) from error
    if not is_intact:
        raise ManifestChanged(f"{MANIFEST} was changed after it was written")
    if (schema := values.pop("schema", None)) != SCHEMA:
        raise UsageError(f"{MANIFEST} is of another version, {schema!r:.80}: upgrade harness")
    manifest = _structure(values)
    if manifest.encode() != content:
        raise ManifestChanged(f"{MANIFEST} was saved again, as with other line endings")
    return manifest


def _structure(values: dict[str, Any]) -> Manifest:
    tables = [values.get(key) for key in ("commits", "files")]
    if not all(isinstance(table, dict) and all(map(_is_hex, table.values())) for table in tables):
        raise ManifestChanged(f"{MANIFEST} has a file or a commit without its digest")
    try:
        return structure(values, Manifest, MANIFEST)
    except UsageError as error:
        raise ManifestChanged(str(error)) from error


def _is_hex(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch("[0-9a-f]{40,64}", value))
