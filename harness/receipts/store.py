"""The receipts on disk, current or kept by `harness keep`; and which of them made an adapter."""

import posixpath
import re
from pathlib import Path

from attrs import frozen

from harness.errors import HarnessError
from harness.identity.adapter import ADAPTER_NOTE
from harness.identity.artifacts import digest_bytes, identify_meaning
from harness.identity.files import digest_file, write_atomically
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.receipts.codec import encode, is_stage_name, read_receipt
from harness.receipts.receipt import Receipt

KEPT = f"{RECEIPTS}/kept"
_NO_NOTE = "none"


def current_paths(project: Project) -> list[Path]:
    return sorted((project.root / RECEIPTS).glob("*.json"))


def kept_paths(project: Project) -> list[Path]:
    return sorted((project.root / KEPT).glob("*.json"))


def keep_receipt(project: Project, receipt: Receipt) -> None:
    path, content = project.root / KEPT / f"{receipt.id}.json", encode(receipt)
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content)


def read_if_intact(path: Path) -> Receipt | None:
    try:
        return read_receipt(path)
    except HarnessError:
        return None


def find_kept(project: Project, cited: str) -> Receipt | None:
    if not re.fullmatch(r"[0-9a-f]{64}", cited):
        return None
    receipt = read_if_intact(project.root / KEPT / f"{cited}.json")
    return receipt if receipt and receipt.id == cited else None


def find_cited(project: Project, stage: str, cited: str) -> Receipt | None:
    """That very receipt of the stage, kept or current."""
    receipt = find_kept(project, cited)
    if receipt is None and is_stage_name(stage):
        receipt = read_if_intact(project.receipt_path(stage))
    return receipt if receipt and (receipt.stage, receipt.id) == (stage, cited) else None


@frozen
class AdapterMetadata:
    """An adapter's tensors give other scores under other class names, or with another tokenizer.

    Digests, each None where it is not known. An older receipt has only those of the bytes.
    """

    note: str | None = None
    note_bytes: str | None = None
    folder_bytes: str | None = None
    tokenizer: str | None = None

    @classmethod
    def of_folder(cls, folder: Path) -> "AdapterMetadata":
        digests = identify_meaning(folder)
        stored = digest_file(folder / ADAPTER_NOTE) if "note" in digests else _NO_NOTE
        note = digests.get("note", _NO_NOTE)
        return cls(note, stored, digest_bytes(folder), digests.get("tokenizer"))

    @classmethod
    def in_receipt(cls, receipt: Receipt, adapter: str) -> "AdapterMetadata":
        files = {**receipt.inputs.artifacts, **receipt.outputs}
        entries = [name for name in files if files[name].get("adapter") == adapter]
        if not entries:
            return cls()
        name = min(entries, key=lambda name: "outside" in files[name])
        note, tokenizer = (files[name].get(kind) for kind in ("note", "tokenizer"))
        if "outside" in files[name]:
            return cls(note, None, files[name].get("sha256"), tokenizer)
        beside = files.get(posixpath.join(posixpath.dirname(name), ADAPTER_NOTE))
        if note is None and beside is None:
            return cls(_NO_NOTE, _NO_NOTE, None, tokenizer)
        return cls(note, (beside or {}).get("sha256"), None, tokenizer)

    def agrees_with(self, other: "AdapterMetadata") -> bool | None:
        """None if that cannot be told."""
        if self.tokenizer and other.tokenizer and self.tokenizer != other.tokenizer:
            return False
        for ours, theirs in ((self.note, other.note), (self.note_bytes, other.note_bytes)):
            if ours and theirs:
                return ours == theirs
        if self.folder_bytes and self.folder_bytes == other.folder_bytes:
            return True
        return True if {self.note, other.note} <= {None, _NO_NOTE} else None


def find_maker(project: Project, adapter: str, folder: Path | None = None) -> Receipt | None:
    """The passing receipt, current or else kept, whose run wrote the adapter with this digest.

    With the adapter's `folder`, that run must have written this note and tokenizer too.
    """
    metadata = AdapterMetadata.of_folder(folder) if folder else AdapterMetadata()
    for path in (*current_paths(project), *kept_paths(project)):
        receipt = read_receipt(path)
        if receipt.verdict == "pass" and has_made(receipt, adapter, metadata):
            return receipt
    return None


def has_made(receipt: Receipt, adapter: str, metadata: AdapterMetadata) -> bool:
    if adapter not in adapters_made(receipt):
        return False
    return AdapterMetadata.in_receipt(receipt, adapter).agrees_with(metadata) is not False


def adapters_made(receipt: Receipt) -> list[str]:
    if receipt.export_check:  # its copy of an adapter has no training behind it
        return []
    return [digests["adapter"] for digests in receipt.outputs.values() if "adapter" in digests]
