"""Reading receipts for a review, where a bad one is a finding and not the end."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from harness.errors import HarnessError, UsageError
from harness.identity.files import read_limited
from harness.project.dvc_yaml import Project
from harness.project.params import flatten
from harness.receipts.codec import MAX_RECEIPT_BYTES, ReceiptAltered, decode
from harness.receipts.findings import Finding, differences
from harness.receipts.receipt import Receipt
from harness.review.storage.git import Git

_LARGEST_TEXT = 64 << 20


def read_or_find(project: Project, path: Path, git: Git | None = None) -> Receipt | Finding:
    name = project.relative(path)
    try:
        content = read_limited(path, MAX_RECEIPT_BYTES)
    except UsageError as error:
        return Finding("unreadable", path.stem, name, found=str(error))
    read = decode_or_find(content, name)
    if git and isinstance(read, Finding) and read.kind == "altered":
        read.details["fields"] = _edited_fields(git, name, content, read.expected)
    return read


def decode_or_find(content: bytes, name: str) -> Receipt | Finding:
    try:
        return decode(content, name)
    except ReceiptAltered as error:
        return Finding("altered", PurePosixPath(name).stem, name, error.recorded, error.computed)
    except UsageError as error:
        return Finding("unreadable", PurePosixPath(name).stem, name, found=str(error))


def files_of(receipt: Receipt) -> dict[str, Mapping[str, Any]]:
    """The artifacts in the project that it read or wrote."""
    files: dict[str, Mapping[str, Any]] = {**receipt.inputs.artifacts, **receipt.outputs}
    return {name: digests for name, digests in files.items() if digests.get("outside") is not True}


def with_other_line_endings(path: Path) -> set[str]:
    """The SHA-256 of a file with LF throughout, and with CRLF."""
    if not path.is_file() or path.stat().st_size > _LARGEST_TEXT:
        return set()
    unix = path.read_bytes().replace(b"\r\n", b"\n")
    return {hashlib.sha256(form).hexdigest() for form in (unix, unix.replace(b"\n", b"\r\n"))}


def _edited_fields(git: Git, name: str, content: bytes, recorded_id: str) -> list[str]:
    """Where HEAD has the receipt as it was written, the edit can be pointed at."""
    try:
        written = git.read("HEAD", name)
        if written is None or decode(written, name).id != recorded_id:
            return []
    except HarnessError:
        return []
    old, new = (flatten(json.loads(text)) for text in (written, content))
    return [finding.name for finding in differences("", "", old, new)]
