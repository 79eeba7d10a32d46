"""The receipts on disk: the current one of each stage, and those that `harness keep` has kept."""

from pathlib import Path

from harness.receipts.codec import read_receipt
from harness.receipts.project import RECEIPTS, Project
from harness.receipts.receipt import Receipt

KEPT = f"{RECEIPTS}/kept"


def current_paths(project: Project) -> list[Path]:
    return sorted((project.root / RECEIPTS).glob("*.json"))


def kept_paths(project: Project) -> list[Path]:
    return sorted((project.root / KEPT).glob("*.json"))


def find_maker(project: Project, adapter: str) -> Receipt | None:
    """The passing receipt, current or else kept, whose run wrote the adapter with this digest."""
    for path in (*current_paths(project), *kept_paths(project)):
        receipt = read_receipt(path)
        if receipt.verdict == "pass" and adapter in adapters_made(receipt):
            return receipt
    return None


def adapters_made(receipt: Receipt) -> list[str]:
    return [digests["adapter"] for digests in receipt.outputs.values() if "adapter" in digests]
