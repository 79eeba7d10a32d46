"""The kernel plan: one launch config for each autotuned kernel in BF16, for one GPU and one fla."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.errors import UsageError
from harness.identity.packages import package_version

FORMAT = 1


def describe_target() -> dict[str, str]:
    """What a timing holds for. The driver and the host hardly move it."""
    return {
        "gpu": torch.cuda.get_device_name(),
        "fla": package_version("fla"),
        "triton": package_version("triton"),
    }


def write_plan(path: Path, configs: Mapping[str, str], timed_on: Mapping[str, int]) -> None:
    plan = {"format": FORMAT, "for": describe_target(), "timed_on": timed_on, "configs": configs}
    try:
        path.write_text(json.dumps(plan, indent=2, sort_keys=True) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def read_plan(path: Path | None, device: str) -> dict[str, str]:
    """The configs by kernel; none without a plan. A plan that was made elsewhere is refused."""
    if path is None:
        return {}
    plan = _parse(path)
    if device != "cuda":
        raise UsageError(f"the kernel plan {path.name} is for a GPU, and the device is {device}")
    for key, here in describe_target().items():
        if (there := plan["for"].get(key)) != here:
            raise UsageError(
                f"the kernel plan {path.name} was made for the {key} {there}, and this is {here}: "
                "run `harness tune` here, or go without a plan"
            )
    return plan["configs"]


def _parse(path: Path) -> dict[str, Any]:
    try:
        plan = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the kernel plan {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"the kernel plan {path.name} is not JSON: {error}") from error
    match plan:
        case {"format": version} if version != FORMAT:
            raise UsageError(
                f"the kernel plan {path.name} has format {version}, and this harness reads {FORMAT}"
            )
        case {"format": _, "for": dict(), "configs": dict(configs)} if configs:
            if all(isinstance(config, str) for config in configs.values()):
                return plan
    raise UsageError(f"{path.name} is not a kernel plan: `harness tune` writes one")
