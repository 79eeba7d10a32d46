"""A back end may be used only where the gates passed it: in that precision, on this runtime."""

import os
from collections.abc import Mapping
from typing import Any

from harness.errors import HarnessError
from harness.kernels.launch.launches import Launches
from harness.project.params import flatten_filled
from harness.receipts.findings import differences
from harness.receipts.receipt import Receipt

GATE_STAGES = ("parity", "repeat")


def require_gated(
    upstream: Mapping[str, Receipt],
    runtime: Mapping[str, Any],
    backends: Mapping[str, str],
    precision: str,
) -> None:
    """`runtime` is measured after determinism is set; `backends` is by kernel."""
    for stage in GATE_STAGES:
        if stage not in upstream:
            raise HarnessError(f"refused: add receipts/{stage}.json to this stage's deps")
        receipt = upstream[stage]
        changes = differences(
            "runtime", stage, flatten_filled(receipt.inputs.runtime), flatten_filled(runtime)
        )
        if change := next(changes, None):
            raise HarnessError(
                f"refused: {stage} passed on another runtime, where {change.name} was "
                f"{change.expected!r} and not {change.found!r}; {_remedy(stage, change.name)}"
            )
        passed = receipt.gating.backends
        for kernel, backend in backends.items():
            if precision not in passed.get(kernel, {}).get(backend, ()):
                raise HarnessError(
                    f"refused: {stage} did not gate the {backend} back end of {kernel} in "
                    f"{precision}; see kernels.check and kernels.backends in params.yaml"
                )


def require_gated_launches(upstream: Mapping[str, Receipt], launches: Launches) -> None:
    """Afterwards: every autotuned kernel ran with a launch config that parity checked."""
    gated = upstream["parity"].gating.launch_configs
    for kernel, configs in launches.sorted_configs().items():
        if unchecked := [config for config in configs if config not in gated.get(kernel, ())]:
            raise HarnessError(f"{kernel} ran with {unchecked[0]}, which parity never checked")


def require_planned_launches(plan: Mapping[str, str], launches: Launches) -> None:
    """Afterwards: a receipt that cites a plan ran nothing by the fixed rule."""
    for kernel, configs in launches.sorted_configs().items() if plan else ():
        for config in configs:
            if config.rpartition(" ")[0] != plan.get(kernel):
                raise HarnessError(
                    f"{kernel} ran with {config}, which is not the kernel plan's config for it: "
                    "run `harness tune` again"
                )


def _remedy(stage: str, changed: str) -> str:
    rank = os.environ.get("RANK", "0")
    if rank == "0":
        return f"run `dvc repro -f {stage}`"
    # The gates run where rank 0 does, so running them again would change nothing.
    if changed.startswith("gpu."):
        return f"rank {rank} needs a GPU like rank 0's: choose them with CUDA_VISIBLE_DEVICES"
    return f"rank {rank} needs the runtime of rank 0"
