"""Does a receipt hold for the tree? A stage asks of its upstream, and `verify` of them all."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from harness.identity.canonical import same_value
from harness.receipts.params import flatten, select_params
from harness.receipts.project import Project, is_code
from harness.receipts.receipt import Receipt

DigestFile = Callable[[Path], str]


@frozen
class Finding:
    kind: str
    stage: str
    name: str
    expected: Any = None
    found: Any = None


def check_receipt(
    project: Project, receipt: Receipt, others: Mapping[str, Receipt], digest: DigestFile
) -> Iterator[Finding]:
    if receipt.verdict != "pass":
        yield Finding("failed", receipt.stage, "verdict", "pass", receipt.verdict)
    yield from _check_chain(project, receipt, others)
    yield from _check_params(project, receipt)
    yield from _check_files(project, receipt, digest)


def differences(
    kind: str, stage: str, recorded: Mapping[str, Any], found: Mapping[str, Any]
) -> Iterator[Finding]:
    for name in sorted(recorded.keys() | found.keys()):
        if name not in recorded or name not in found or not same_value(recorded[name], found[name]):
            yield Finding(kind, stage, name, recorded.get(name), found.get(name))


def _check_chain(
    project: Project, receipt: Receipt, others: Mapping[str, Receipt]
) -> Iterator[Finding]:
    declared = project.stages.get(receipt.stage)
    for name in sorted({*receipt.inputs.upstream, *(declared.upstream if declared else ())}):
        cited, present = receipt.inputs.upstream.get(name), others.get(name)
        if present is None or present.id != cited:
            yield Finding("upstream", receipt.stage, name, cited, present and present.id)


def _check_params(project: Project, receipt: Receipt) -> Iterator[Finding]:
    declared = project.stages.get(receipt.stage)
    found = select_params(project.root, declared.params if declared else receipt.inputs.params)
    yield from differences("param", receipt.stage, flatten(receipt.inputs.params), flatten(found))


def _check_files(project: Project, receipt: Receipt, digest: DigestFile) -> Iterator[Finding]:
    inputs, declared = receipt.inputs, project.stages.get(receipt.stage)
    recorded = inputs.sources | {
        name: digests["sha256"]
        for name, digests in (inputs.artifacts | receipt.outputs).items()
        if not digests.get("outside")
    }
    covered = project.files_under([*declared.file_deps, *declared.file_outs] if declared else [])
    for name in sorted({*recorded, *covered}):
        path = project.root / name
        found = digest(path) if path.exists() or path.is_symlink() else None
        if found != recorded.get(name):
            is_source = name in inputs.sources or (name not in recorded and is_code(name))
            kind = "source" if is_source else "artifact" if found else "absent"
            yield Finding(kind, receipt.stage, name, recorded.get(name), found)
