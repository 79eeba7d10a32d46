"""This harness's own stages, and the params that an older dvc.yaml would silently not pass on."""

import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from harness.config.structuring import UPGRADE, unstructure
from harness.errors import UsageError
from harness.probe.params import Params
from harness.project.dvc_yaml import FINGERPRINTS, PIPELINE_FILE, Declaration, Project, is_within
from harness.project.layout import CURVE, SNAPSHOTS
from harness.project.params import flatten
from harness.project.used_params import SELECTIONS, WRITTEN_AS, covers, selected
from harness.receipts.findings import differences

FIRST_STAGES = frozenset({"probe", "data", "build", "parity", "repeat", "train", "evaluate"})
"""Every `harness init` has written these, so a project that lacks one has removed it."""


def template_root() -> Path:
    """A wheel has the files inside the package. A checkout has them at its root."""
    package = Path(__file__).resolve().parents[1]
    for root in (package / "templates", package.parent):
        if (root / PIPELINE_FILE).is_file():
            return root
    raise UsageError(f"the harness at {package} has no templates: install it again with pip")


@functools.cache
def bundled_stages() -> Mapping[str, Declaration]:
    return Project(template_root()).stages


def runs_bundled_code(project: Project, stage: Declaration) -> bool:
    script = project.root / f"stages/{stage.name}.py"
    called = re.search(rf" (\./)?stages[./]{re.escape(stage.name)}\b", " ".join(stage.command))
    if not called or stage.wdir != ".":
        return False
    return not script.is_file() or b"harness.pipeline" in script.read_bytes()


def require_supported(project: Project, params: Params, fingerprints: Mapping[str, Any]) -> None:
    """A param at its default needs nothing, so a project runs until it uses a newer feature."""
    ours = {name for name, stage in project.stages.items() if runs_bundled_code(project, stage)}
    if not ours - {"probe"}:
        return
    defaults = flatten(unstructure(Params()))
    changed = [key for key, now in flatten(unstructure(params)).items() if now != defaults.get(key)]
    anywhere = tuple(key for stage in project.stages.values() for key in stage.params)
    for name, wanted in bundled_stages().items():
        stage, lacks = project.stages.get(name), {}
        read = [key for key in changed if covers(wanted.params, key)]
        removed = name in FIRST_STAGES or (project.root / f"stages/{name}.py").exists()
        if stage is None and not removed:
            lacks = {key: f"the stage {name}" for key in read if not covers(anywhere, key)}
        elif stage and name in ours and not stage.frozen:
            unread = [key for key in read if not covers(stage.params, key)]
            lacks = dict.fromkeys(unread, f"it among the params of {name}")
            for path, keys in _carried_by(project, stage, fingerprints).items():
                if _lists(wanted, path) and not _lists(stage, path):
                    lacks |= {key: f"{path} in {name}" for key in changed if key in keys}
        for key, entry in lacks.items():
            raise UsageError(f"{key} is set, but {PIPELINE_FILE} lacks {entry}{UPGRADE}")


def _carried_by(
    project: Project, stage: Declaration, fingerprints: Mapping[str, Any]
) -> dict[str, Collection[str]]:
    """By file, the params that would have no effect on a stage that does not list it."""
    carried = {f"{FINGERPRINTS}/{file}.json": roles for file, roles in fingerprints.items()}
    for path, select in SELECTIONS.items() if stage.name != "probe" else ():
        changes = differences("", "", select({}, {}), selected(project.root, path))
        keys = (WRITTEN_AS.get(change.name, change.name) for change in changes)
        carried[path] = [key for key in keys if not covers(stage.params, key)]
    return carried | {CURVE: ["train.validate_every"], SNAPSHOTS: ["train.snapshot_every"]}


def _lists(stage: Declaration, path: str) -> bool:
    return is_within(path, stage.deps + stage.outs)
