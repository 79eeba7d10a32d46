"""Fingerprints that make DVC rerun on a change outside the project."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.evaluation.text_metrics import describe_metrics, project_sources
from harness.identity.files import digest_file, write_atomically
from harness.identity.packages import (
    KERNEL_PACKAGES,
    MODEL_PACKAGES,
    QLORA_PACKAGES,
    describe_packages,
)
from harness.identity.runtime import measure_runtime
from harness.identity.shards import is_glob, list_shards
from harness.probe.params import read_params
from harness.probe.retraining import warn_of_retraining
from harness.project.dvc_yaml import FINGERPRINTS, RECEIPTS, Declaration, Project, is_within
from harness.project.lockfile import LOCK_FILE
from harness.project.paths import origin_of
from harness.project.used_params import A_FILE, SELECTIONS, TRAIN_DATA, covers, selected
from harness.receipts import external_inputs
from harness.receipts.external_inputs import identify_external
from harness.recording.imports import belongs_to
from harness.recording.upstream import require_frozen_to_hold

logger = logging.getLogger(__name__)


def write_fingerprints(project: Project) -> dict[str, Any]:
    """All params are checked here, before DVC deletes the outputs of any later stage."""
    params = read_params(project)
    fingerprints: dict[str, Any] = {}
    data = external_inputs.data_files(params.data) | external_inputs.chat_template_file(params.data)
    for name, inputs in (
        ("data", data),
        ("base", external_inputs.base_folder(params.model)),
        ("plan", external_inputs.plan_file(params.kernels)),
    ):
        for role, path in inputs.items():
            require_safe_from_dvc(project, role, path)
        fingerprints[name] = {role: identify_external(role, path) for role, path in inputs.items()}
    if any(TRAIN_DATA in stage.deps for stage in project.stages.values()):
        external_inputs.require_own_shards(params.data)  # that stage sees no held-out file
    own = () if belongs_to(project, Path(__file__).resolve()) else ("harness",)
    fingerprints["runtime"] = measure_runtime(params.runtime, (*MODEL_PACKAGES, *own))
    # Apart, so that a new fla does not rebuild the data and the model.
    fingerprints["kernels"] = describe_packages(KERNEL_PACKAGES + QLORA_PACKAGES)
    for name, fingerprint in fingerprints.items():
        _write(project, f"{FINGERPRINTS}/{name}.json", fingerprint)
    fingerprints["metric_code"] = _of_metrics(project, params.evaluate.metrics)
    newer = {f"{FINGERPRINTS}/metric_code.json": fingerprints["metric_code"]}
    for name, fingerprint in (newer | _of_selections(project, fingerprints["data"])).items():
        if any(is_within(name, stage.outs) for stage in project.stages.values()):
            _write(project, name, fingerprint)
    runtime = fingerprints["runtime"]
    runtime = runtime | {"packages": runtime["packages"] | fingerprints["kernels"]}
    for warning in (*_left_behind(project), *warn_of_retraining(project, runtime)):
        logger.warning(f"probe: {warning}")
    require_frozen_to_hold(project)
    return fingerprints


def _of_metrics(project: Project, names: Sequence[str]) -> dict[str, Any]:
    """They are imported, so one that cannot be is refused before the training."""
    sources = {name: digest_file(project.root / name) for name in project_sources(names, project)}
    packages = describe_metrics(names)
    return {"evaluate.metrics": {"packages": packages, "sources": sources}} if packages else {}


def _of_selections(project: Project, digests: Mapping[str, Any]) -> dict[str, Any]:
    """Each one's params, with the digests of the files that these name."""
    found = {}
    for name in SELECTIONS:
        params = selected(project.root, name)
        files = {role: digests[role] for role in digests if params.get(role, A_FILE) != A_FILE}
        found[name] = {"params": params, "files": files}
    return found


def _write(project: Project, name: str, fingerprint: Any) -> None:
    content = json.dumps(fingerprint, indent=2, sort_keys=True) + "\n"
    write_atomically(project.root / name, content.encode())


def require_safe_from_dvc(project: Project, role: str, path: Path) -> None:
    """DVC deletes a stage's outs before it runs it, and with them any input that was put there."""
    is_sharded = role in external_inputs.SPLITS and (is_glob(path) or path.is_dir())
    files = (path, *(list_shards(path).values() if is_sharded else ()))
    names = {project.relative(one) for file in files for one in (file, file.resolve())}
    for stage in project.stages.values():
        deleted = [out for out in stage.outs if out not in stage.persisted]
        for name in sorted(names) if stage.receipt in stage.outs else ():
            out = next((out for out in deleted if is_within(name, [out])), None)
            if out and not _makes_it_first(project, stage, role, name):
                raise UsageError(
                    f"{role}: DVC deletes {out} before it runs {stage.address}, so {name} would "
                    "be lost: move it out of there; if a stage of your own makes it, "
                    "list it among the deps of probe"
                )


def _makes_it_first(project: Project, maker: Declaration, role: str, name: str) -> bool:
    """Does it run without the probe, and does the probe or a reader wait for the file?"""
    if any(is_within(dep, [FINGERPRINTS]) for dep in maker.deps):
        return False
    return any(
        is_within(name, stage.deps) or maker.name in stage.upstream
        for stage in project.stages.values()
        if covers(stage.params, role)
        or (role.startswith("data.") and TRAIN_DATA in stage.deps)  # `held_out` comes after it
        or any(is_within(out, [FINGERPRINTS]) for out in stage.outs)
    )


def _left_behind(project: Project) -> Iterator[str]:
    """A queued or temporary experiment gets only the files that git tracks."""
    live = origin_of(project.root) if "DVC_EXP_NAME" in os.environ else None
    if live is None:
        return
    evidence = [*live.glob(LOCK_FILE), *sorted((live / RECEIPTS).rglob("*.json"))]
    names = (path.relative_to(live) for path in evidence)
    if lacking := [name for name in names if not (project.root / name).exists()]:
        yield (
            f"git does not track {lacking[0]}, so this experiment cannot reuse what has passed: "
            f"run `git add dvc.lock {RECEIPTS}` before queueing"
        )
