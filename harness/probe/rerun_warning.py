"""Saying so first, when nothing but the runtime is about to cost a finished adapter."""

from collections.abc import Iterator, Mapping
from typing import Any

from harness.errors import UsageError
from harness.probe import backup
from harness.project.dvc_yaml import FINGERPRINTS, Declaration, Project, is_within
from harness.project.lockfile import Lock, md5_of
from harness.project.params import flatten
from harness.project.paths import origin_of
from harness.receipts.checks import Reader, check_receipt
from harness.receipts.external_inputs import BASE
from harness.receipts.findings import Finding, differences
from harness.receipts.frozen import TINY_MODEL, is_runtime_param
from harness.receipts.receipt import Receipt
from harness.receipts.store import adapters_made, read_if_intact

_OF_THE_RUNTIME = (f"{FINGERPRINTS}/runtime.json", f"{FINGERPRINTS}/kernels.json")
_MOST_SHOWN = 6


def warn_of_retraining(project: Project, runtime: Mapping[str, Any]) -> Iterator[str]:
    """The run goes on, for nobody may be watching. The advice holds until the training ends."""
    if origin_of(project.root):  # a scratch checkout has nothing to lose
        return
    for declared in project.stages.values():
        receipt = read_if_intact(project.receipt_path(declared.name))
        earlier = backup.backed_up_run(project, declared.name)
        if earlier and backup.was_displaced(project, earlier):
            yield (
                f"{declared.name} began again and did not finish. To go back to its last adapter, "
                f"stop this run, then: {_commands(declared)}"
            )
            continue
        if earlier and (declared.frozen or not receipt or receipt.id != earlier.id):
            backup.discard(project, declared.name)
            earlier = None
        if declared.frozen or not (receipt and adapters_made(receipt)):
            continue
        if changes := _runtime_alone(project, declared, receipt, runtime, begun=bool(earlier)):
            if not earlier:
                backup.back_up(project, receipt)
            yield _warning(declared, changes)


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
    recorded, current = (
        {key: value for key, value in flatten(side).items() if value != {}}
        for side in (receipt.inputs.runtime, runtime)
    )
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
