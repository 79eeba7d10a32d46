"""Receipts of runs under `runtime.portable`."""

from harness.project.params import flatten
from harness.receipts.receipt import Receipt


def portable_version(receipt: Receipt) -> int | None:
    """Of the arithmetic that computed its outputs. A stage that only read the param has none."""
    version = receipt.results.get("portable")
    return version if type(version) is int and asks_for_portable(receipt) else None


def asks_for_portable(receipt: Receipt) -> bool:
    return flatten(receipt.inputs.config).get("runtime.portable") is True


def on_another_machine(a: Receipt, b: Receipt) -> bool:
    """Were both portable, and on other runtimes?"""
    return (
        bool(portable_version(a) and portable_version(b)) and a.inputs.runtime != b.inputs.runtime
    )
