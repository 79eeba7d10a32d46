"""A finished training that DVC is about to run again, when nothing but the runtime has changed.

The probe says so first, and backs it up before DVC deletes it. `harness keep` can put it back.
"""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, UsageError
from harness.identity.files import digest_file, write_atomically
from harness.project.dvc_yaml import (
    FINGERPRINTS,
    RECEIPTS,
    Declaration,
    Project,
    is_within,
    receipt_name,
)
from harness.project.lockfile import Lock, md5_of
from harness.project.params import flatten_filled
from harness.project.paths import origin_of
from harness.receipts.checks import Reader, check_receipt
from harness.receipts.codec import encode
from harness.receipts.external_inputs import BASE
from harness.receipts.findings import Finding, differences
from harness.receipts.frozen import TINY_MODEL, is_runtime_param
from harness.receipts.receipt import Receipt
from harness.receipts.store import adapters_made, current_paths, read_if_intact
from harness.recording.locking import is_running

_BACKUPS = ".harness/aside"
_OF_THE_RUNTIME = (f"{FINGERPRINTS}/runtime.json", f"{FINGERPRINTS}/kernels.json")
_MOST_SHOWN = 6


def warn_of_retraining(project: Project, runtime: Mapping[str, Any]) -> Iterator[str]:
    """The run goes on, for nobody may be watching. The advice holds until the training ends."""
    if origin_of(project.root):  # a scratch checkout has nothing to lose
        return
    for declared in project.stages.values():
        receipt = read_if_intact(project.receipt_path(declared.name))
        earlier = _backed_up_run(project, declared.name)
        if earlier and _was_displaced(project, earlier):
            yield (
                f"{declared.name} began again and did not finish. To go back to its last adapter, "
                f"stop this run, then: {_commands(declared)}"
            )
            continue
        if earlier and (declared.frozen or not receipt or receipt.id != earlier.id):
            _discard(project, declared.name)
            earlier = None
        if declared.frozen or not (receipt and adapters_made(receipt)):
            continue
        if changes := _runtime_alone(project, declared, receipt, runtime, begun=bool(earlier)):
            if not earlier:
                _back_up(project, receipt)
            yield _warning(declared, changes)


def backed_up_receipts(project: Project) -> list[Path]:
    return sorted((project.root / _BACKUPS).glob(f"*/{RECEIPTS}/*.json"))


def put_back(project: Project) -> list[Receipt]:
    """Only over a rerun that has no receipt, so nothing finished is ever replaced."""
    stages = sorted(folder.name for folder in (project.root / _BACKUPS).glob("*"))
    runs = [run for stage in stages if (run := _backed_up_run(project, stage))]
    displaced = [run for run in runs if _was_displaced(project, run)]
    for run in displaced:
        _put_back(project, run)
    return displaced


def _back_up(project: Project, receipt: Receipt) -> None:
    """Its outputs, and the current receipts. Its own comes last, and marks the copy as whole."""
    _discard(project, receipt.stage)
    project.scratch()
    folder, own = _folder(project, receipt.stage), receipt_name(receipt.stage)
    others = {project.relative(path) for path in current_paths(project)} - {own}
    for name in (*receipt.outputs, *others):
        _copy(project.root / name, folder / name)
    write_atomically(folder / own, encode(receipt))


def _discard(project: Project, stage: str) -> None:
    shutil.rmtree(_folder(project, stage), ignore_errors=True)


def _backed_up_run(project: Project, stage: str) -> Receipt | None:
    return read_if_intact(_folder(project, stage) / receipt_name(stage))


def _was_displaced(project: Project, run: Receipt) -> bool:
    """Has DVC begun to run the stage again, and not finished?"""
    path = project.receipt_path(run.stage)
    if not path.exists():
        return True
    current = read_if_intact(path)
    gone = not all((project.root / name).exists() for name in run.outputs)
    return gone and current is not None and current.id == run.id


def _put_back(project: Project, run: Receipt) -> None:
    if is_running(project, run.stage):
        raise HarnessError(f"{run.stage} is running: stop it, and its last run can be put back")
    folder = _folder(project, run.stage)
    for name, digests in run.outputs.items():
        if not (folder / name).is_file() or digest_file(folder / name) != digests["sha256"]:
            raise HarnessError(f"{folder / name} is not as it was set aside: remove {folder}")
    for name in run.outputs:
        _copy(folder / name, project.root / name)
    write_atomically(project.receipt_path(run.stage), encode(run))


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # it may be a link into DVC's cache
    shutil.copyfile(source, target)


def _folder(project: Project, stage: str) -> Path:
    return project.root / _BACKUPS / stage


def _runtime_alone(
    project: Project,
    declared: Declaration,
    receipt: Receipt,
    runtime: Mapping[str, Any],
    *,
    begun: bool,
) -> list[Finding]:
    """What changed, if that is all of the machine, and the adapter is here to be lost."""
    if _gets_another_base(receipt, runtime):
        return []
    changes = _runtime_changes(receipt, runtime)
    if changes and not _fingerprints_moved(project, declared):
        changes = []
    cited = (read_if_intact(project.receipt_path(name)) for name in receipt.inputs.upstream)
    chain, read = {one.stage: one for one in (receipt, *cited) if one}, Reader.of_cache()
    params = {}
    for one in chain.values():
        for finding in check_receipt(project, one, chain, read):
            if is_runtime_param(finding.name):
                params[finding.name] = finding
            elif finding.name in receipt.outputs or not _will_be_mended(finding, begun=begun):
                return []
        if not (changes or params):
            return []
    return [*params.values(), *(c for c in changes if f"runtime.{c.name}" not in params)]


def _will_be_mended(finding: Finding, *, begun: bool) -> bool:
    """`begun`: an earlier run, which was stopped, has replaced some of the upstream already."""
    remade = begun and (finding.kind == "upstream" or is_within(finding.name, [TINY_MODEL]))
    return remade or finding.kind in ("absent", "frozen")


def _runtime_changes(receipt: Receipt, runtime: Mapping[str, Any]) -> list[Finding]:
    recorded, current = flatten_filled(receipt.inputs.runtime), flatten_filled(runtime)
    changes = list(differences("runtime", receipt.stage, recorded, current))
    versions = {c.name.removesuffix("version") for c in changes if c.name.endswith(".version")}
    seen = [
        change
        for change in changes
        if change.name in current
        and (change.name in recorded or change.name.startswith("environment."))
        and change.name.removesuffix("sha256") not in versions
    ]
    # A stage sets some variables for itself, so one that is not set here is the last suspect.
    return seen or [change for change in changes if change.name.startswith("environment.")]


def _fingerprints_moved(project: Project, declared: Declaration) -> bool:
    try:
        locked = Lock.read(project.root).deps.get(declared.address, {})
    except UsageError:
        return False
    names = locked.keys() & _OF_THE_RUNTIME
    return any(md5_of((project.root / name).read_bytes()) != locked[name] for name in names)


def _warning(declared: Declaration, changes: list[Finding]) -> str:
    lines = [f"only the runtime has changed, and DVC is about to run {declared.name} again"]
    lines += [f"  {_describe(change)}" for change in changes[:_MOST_SHOWN]]
    lines += [f"  and {len(changes) - _MOST_SHOWN} more"] if len(changes) > _MOST_SHOWN else []
    lines.append("To keep the adapter instead, stop this run before the training ends, then:")
    return "\n".join([*lines, f"  {_commands(declared)}"])


def _gets_another_base(receipt: Receipt, runtime: Mapping[str, Any]) -> bool:
    """The tiny model has other shapes on another device, and no adapter fits both."""
    inputs = receipt.inputs
    tiny = any(is_within(name, [TINY_MODEL]) for name in inputs.artifacts)
    moved = inputs.runtime.get("device") != runtime["device"]
    return tiny and moved and BASE not in inputs.artifacts


def _describe(change: Finding) -> str:
    if change.name.endswith(".sha256"):
        return f"{change.name.removesuffix('.sha256')}   the same version, with other files"
    was, now = ("not set" if value is None else value for value in (change.expected, change.found))
    return f"{change.name}   {was} → {now}"


def _commands(declared: Declaration) -> str:
    return f"harness keep && dvc freeze {declared.address} && dvc repro"
