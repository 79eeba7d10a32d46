"""How the runtime here differs from a recorded one, as far as can be seen without torch."""

import functools
import os
import platform
import re
from collections.abc import Iterable, Iterator
from typing import Any

from harness.errors import UsageError
from harness.identity.packages import describe_packages, package_locations, package_version
from harness.identity.runtime import describe_cpu, describe_gpu, numeric_environment
from harness.project.params import flatten, flatten_filled
from harness.receipts.findings import Finding, differences
from harness.receipts.receipt import Receipt
from harness.review.scores import section
from harness.standalone.run.environment import describe_environment, find_python

_IMPORT_NAME = re.compile(r"(?!__)\w+")


def runtime_differences(receipts: Iterable[Receipt]) -> Iterator[Finding]:
    version = functools.cache(lambda name: package_locations(name) and package_version(name))
    content = functools.cache(lambda name: describe_packages([name])[name]["sha256"])
    child = functools.cache(_child_runtime)
    for receipt in receipts:
        recorded = receipt.inputs.runtime
        if "distributions" in recorded:
            yield from _compare(receipt, child())
            continue
        # A dotted name would be imported to be found, and a receipt is untrusted.
        names = [name for name in section(recorded, "packages") if _IMPORT_NAME.fullmatch(name)]
        versions = {name: {"version": version(name) or None} for name in names}
        # Hashing torch is worth its time only where nothing cheaper tells the two apart.
        yield from _compare(receipt, _machine(recorded) | {"packages": versions}) or _compare(
            receipt,
            {"packages": {name: {"sha256": content(name)} for name in names if version(name)}},
        )


def _compare(receipt: Receipt, current: dict[str, Any]) -> list[Finding]:
    recorded = flatten(receipt.inputs.runtime)
    found = flatten_filled(current)
    return list(differences("runtime", receipt.stage, {k: recorded.get(k) for k in found}, found))


def _machine(recorded: dict[str, Any]) -> dict[str, Any]:
    current = {
        "python": platform.python_version(),
        "architecture": platform.machine(),
        # Only those set here: a stage sets some for itself.
        "environment": numeric_environment(os.environ),
    }
    if "gpu" not in recorded:
        return current | {"cpu": describe_cpu()}
    try:
        return current | {"gpu": describe_gpu()}
    except UsageError:
        return current | {"device": "cpu"}


def _child_runtime() -> dict[str, Any]:
    try:
        runtime = describe_environment(*find_python(["python"], None))
    except UsageError:
        return {"python": None}
    return {key: value for key, value in runtime.items() if key != "python_from"}
