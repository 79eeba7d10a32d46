"""The receipts on disk: the current one of each stage, and those that `harness keep` has kept."""

import re
from pathlib import Path

from harness.errors import HarnessError
from harness.identity.files import write_atomically
from harness.project.dvc_yaml import RECEIPTS, Project
from harness.receipts.adapter_metadata import AdapterMetadata
from harness.receipts.codec import encode, is_stage_name, read_receipt
from harness.receipts.receipt import Receipt

KEPT = f"{RECEIPTS}/kept"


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
    return [digests["adapter"] for digests in receipt.outputs.values() if "adapter" in digests]
