"""The params that a stage uses, where a list of keys in dvc.yaml cannot say which.

DVC fails on a listed key that params.yaml lacks, and cannot list a key for some of its values
only. So the probe writes each of these selections to a file, and a stage that has the file among
its deps gets its params. The file only makes DVC rerun: a stage and `verify` both select from
params.yaml itself, so a file that is stale or absent misleads neither.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.config import BUILT_IN_DATA
from harness.project.dvc_yaml import FINGERPRINTS, Declaration
from harness.project.params import select_params

TRAIN_DATA = f"{FINGERPRINTS}/train_data.json"
SELECTION = f"{FINGERPRINTS}/selection.json"
A_FILE = "<a file>"
"""`data.test`, to a stage that only needs to know that it is no share of the train file."""
WRITTEN_AS = {"train.decays": "train.weight_decay", "train.clips": "train.max_grad_norm"}
"""The gates' settings that only say whether a param is on."""

Section = Mapping[str, Any]


def _train_data(data: Section, train: Section) -> dict[str, Any]:
    """A share decides the training rows. A file of held-out rows does not."""
    used = {"test": BUILT_IN_DATA, **data}
    if isinstance(used["test"], str) and used["test"] != BUILT_IN_DATA:
        used["test"] = A_FILE
    if isinstance(used.get("validation"), str | None):
        used.pop("validation", None)
    return {f"data.{key}": value for key, value in used.items()}


def _selection(data: Section, train: Section) -> dict[str, Any]:
    """The file of validation rows, if they decide which weights are kept."""
    chooses = train.get("select") == "best" or train.get("patience") is not None
    file = data.get("validation")
    return {"data.validation": file} if chooses and isinstance(file, str) else {}


def _gates(data: Section, train: Section) -> dict[str, Any]:
    """The fields of `GatedTraining`."""
    targets = train.get("targets") or "all-linear"
    names = sorted(map(str, targets if isinstance(targets, list) else [targets]))
    return {
        "train.targets": None if [name.lower() for name in names] == ["all-linear"] else names,
        "train.rslora": train.get("rslora", False),
        "train.decays": train.get("weight_decay", 0) != 0,
        "train.clips": train.get("max_grad_norm", 1) is not None,
        # Only if it is on, for the receipts from before this param to hold.
        **({"train.graphs": train["graphs"]} if train.get("graphs") else {}),
    }


def _sharding(data: Section, train: Section) -> dict[str, Any]:
    """`evaluate` spreads the base over as many ranks as `train` does."""
    sharded = {"train.shard_base": train.get("shard_base"), "train.ranks": train.get("ranks", 1)}
    return sharded if train.get("shard_base") else {}


SELECTIONS: dict[str, Callable[[Section, Section], dict[str, Any]]] = {
    TRAIN_DATA: _train_data,
    SELECTION: _selection,
    f"{FINGERPRINTS}/gates.json": _gates,
    f"{FINGERPRINTS}/sharding.json": _sharding,
}


def selected(root: Path, file: str) -> dict[str, Any]:
    """A section that is no mapping counts as empty here: the probe refuses it."""
    found = select_params(root, ("data", "train"))
    data, train = (s if isinstance(s := found.get(key), dict) else {} for key in ("data", "train"))
    return SELECTIONS[file](data, train)


def used_params(root: Path, declared: Declaration) -> dict[str, Any]:
    """Those that it lists, as they are written, and those of the selections among its deps."""
    params = select_params(root, declared.params)
    for file in (dep for dep in declared.deps if dep in SELECTIONS):
        params |= {k: v for k, v in selected(root, file).items() if not covers(declared.params, k)}
    return params


def covers(declared: tuple[str, ...], param: str) -> bool:
    return any(key == "params.yaml:" or f"{param}.".startswith(f"{key}.") for key in declared)
