"""A training may run only with the targets and the kind of optimizer that the gates passed.

Apart from `require`, which stages that do not depend on `harness/training` import too.
"""

import json
from collections.abc import Mapping

from harness.config.structuring import unstructure
from harness.errors import HarnessError
from harness.gates.require import GATE_STAGES
from harness.receipts.receipt import Receipt
from harness.training.config import GatedTraining

_PARAMS = {
    "targets": "train.targets",
    "rslora": "train.rslora",
    "decays": "train.weight_decay",
    "clips": "train.max_grad_norm",
    "graphs": "train.graphs",
}


def require_gated_training(upstream: Mapping[str, Receipt], training: GatedTraining) -> None:
    """A receipt that does not say is from when the model gates knew only the defaults."""
    for stage in GATE_STAGES:
        covered = upstream[stage].gating.training or unstructure(GatedTraining())
        covered = {"graphs": False} | covered
        for key, wanted in unstructure(training).items():
            if key not in covered or covered[key] != wanted:
                raise HarnessError(
                    f"refused: {stage} did not gate this {_PARAMS[key]}: it ran with "
                    f"{key}: {json.dumps(covered.get(key))}, and not {json.dumps(wanted)}; "
                    "run `dvc repro`, after `harness init --upgrade` in an older project"
                )
