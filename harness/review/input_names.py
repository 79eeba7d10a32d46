"""What people call a run's inputs, and the settings that they would ask about first."""

from itertools import pairwise
from typing import Any

from harness.config import BUILT_IN_DATA, TINY
from harness.project.params import flatten
from harness.receipts.external_inputs import BASE, ROLES, SPLITS
from harness.receipts.receipt import Receipt
from harness.receipts.results import BaseName
from harness.review.scores import section


def input_names(receipt: Receipt) -> dict[str, str]:
    """By role, as the params or the command gave them. The base's name is under `base`."""
    inputs = receipt.inputs
    config = flatten(inputs.params) | flatten(inputs.config)
    flags = dict(pairwise(part for word in inputs.command for part in word.split("=", 1)))
    roles = (*ROLES, *receipt.roles)
    names = {role: config.get(role) or flags.get(f"--{role}") for role in roles}
    for split in SPLITS:
        if isinstance(share := names[split], float):
            names[split] = f"{share:.1%} of data.train"
        elif names[split] == BUILT_IN_DATA:
            names[split] = f"the built-in {BUILT_IN_DATA} data"
    source, base = receipt.scoring.base_source or BaseName(name=None), names.pop(BASE)
    if base == TINY:
        base = f"the {TINY} model with the shapes of {config.get('model.preset')}"
    names["base"] = source.name or base or names.get("base")
    names["revision"] = source.revision or config.get("model.revision")
    return {role: name for role, name in names.items() if isinstance(name, str)}


def main_settings(receipt: Receipt) -> dict[str, Any]:
    """The config's section for this stage, where it has one; otherwise all of the config."""
    config = receipt.inputs.config
    own = section(config, receipt.stage) or {k: v for k, v in config.items() if k != "runtime"}
    return {key: value for key, value in flatten(own).items() if value not in (None, [], {})}
