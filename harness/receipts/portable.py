"""Receipts of runs under `runtime.portable`."""

from collections.abc import Mapping
from typing import Any

from harness.project.params import flatten
from harness.receipts.receipt import Receipt

_HARDWARE = ("architecture", "cpu", "gpu", "environment")
"""The last has the variables that hold a processor to other instructions."""


def portable_version(receipt: Receipt) -> int | None:
    """Of the arithmetic that computed its outputs. A stage that only read the param has none."""
    version = receipt.results.get("portable")
    return version if type(version) is int and asks_for_portable(receipt) else None


def asks_for_portable(receipt: Receipt) -> bool:
    return flatten(receipt.inputs.config).get("runtime.portable") is True


def on_another_machine(a: Receipt, b: Receipt) -> bool:
    """Were both portable, and on other hardware?"""
    ours, theirs = ([each.inputs.runtime.get(part) for part in _HARDWARE] for each in (a, b))
    return bool(portable_version(a) and portable_version(b)) and ours != theirs


def model_code(runtime: Mapping[str, Any]) -> tuple[str, ...]:
    """The versions that decide which operators a model calls. A build, such as +cpu, does not."""
    recorded, names = flatten(runtime), ("torch", "transformers", "peft")
    return tuple(str(recorded.get(f"packages.{name}.version")).split("+")[0] for name in names)
