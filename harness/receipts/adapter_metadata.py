"""An adapter's tensors give other scores under other class names, or with another tokenizer."""

import posixpath
from pathlib import Path

from attrs import frozen

from harness.identity.adapter import ADAPTER_NOTE
from harness.identity.artifacts import digest_bytes, identify_meaning
from harness.identity.files import digest_file
from harness.receipts.receipt import Receipt

_NO_NOTE = "none"


@frozen
class AdapterMetadata:
    """Digests, each None where it is not known. An older receipt has only those of the bytes."""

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
