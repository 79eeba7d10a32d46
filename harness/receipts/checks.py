"""Does a receipt hold for the tree? A stage asks of its upstream, and `verify` of them all."""

import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from attrs import evolve

from harness.errors import UsageError
from harness.identity.canonical import digest_value
from harness.receipts.finding import Finding, differences
from harness.receipts.params import flatten, select_params
from harness.receipts.project import Declaration, Project, is_outside, is_within
from harness.receipts.receipt import Receipt

__all__ = ["Finding", "check_receipt", "declaration_of", "differences"]

DigestPath = Callable[[Path], str]


def check_receipt(
    project: Project, receipt: Receipt, others: Mapping[str, Receipt], digest: DigestPath
) -> Iterator[Finding]:
    if receipt.verdict != "pass":
        details = {"failures": receipt.results.get("failures", [])}
        yield Finding("failed", receipt.stage, "verdict", "pass", receipt.verdict, details)
    declared = declaration_of(project, receipt)
    yield from _check_declaration(project, receipt)
    yield from _check_chain(receipt, declared, others)
    yield from _check_params(project, receipt, declared)
    yield from _check_files(project, receipt, declared, digest)


def declaration_of(project: Project, receipt: Receipt) -> Declaration:
    """As dvc.yaml has it now, or, for a run outside DVC, as the receipt has it."""
    recorded = receipt.inputs.declaration
    ignored = tuple(recorded.get("ignored", ()))
    if receipt.from_dvc and receipt.stage in project.stages:
        return evolve(project.stages[receipt.stage], ignored=ignored)
    deps, outs = (tuple(recorded.get(key, ())) for key in ("deps", "outs"))
    return Declaration(receipt.stage, deps=deps, outs=outs, ignored=ignored)


def _check_declaration(project: Project, receipt: Receipt) -> Iterator[Finding]:
    declared = project.stages.get(receipt.stage)
    if not receipt.from_dvc:
        if declared and declared.receipt in declared.outs:
            yield Finding("undeclared", receipt.stage, declared.receipt)
    elif declared is None or declared.receipt not in declared.outs:
        yield Finding(
            "orphan", receipt.stage, project.relative(project.receipt_path(receipt.stage))
        )
    elif receipt.inputs.declaration.get("cmd") not in (None, digest_value(declared.command)):
        ran, now = " ".join(receipt.inputs.command), " && ".join(declared.command)
        yield Finding("command", receipt.stage, "cmd", ran, now)


def _check_chain(
    receipt: Receipt, declared: Declaration, others: Mapping[str, Receipt]
) -> Iterator[Finding]:
    for name in sorted({*receipt.inputs.upstream, *declared.upstream}):
        cited, present = receipt.inputs.upstream.get(name), others.get(name)
        if present is None or present.id != cited:
            yield Finding("upstream", receipt.stage, name, cited, present and present.id)


def _check_params(project: Project, receipt: Receipt, declared: Declaration) -> Iterator[Finding]:
    names = declared.params if declared.address else receipt.inputs.params
    try:
        for name in () if declared.address else names:
            if is_outside(posixpath.normpath(name.rpartition(":")[0])):
                raise UsageError(f"{declared.receipt} names {name!r}, which leaves the project")
        found = select_params(project.root, names)
        yield from differences(
            "param", receipt.stage, flatten(receipt.inputs.params), flatten(found)
        )
    except UsageError as error:
        yield Finding("unreadable", receipt.stage, "params", found=str(error))


def _check_files(
    project: Project, receipt: Receipt, declared: Declaration, digest: DigestPath
) -> Iterator[Finding]:
    recorded = dict(receipt.inputs.sources)
    for name, digests in (receipt.inputs.artifacts | receipt.outputs).items():
        if digests.get("outside") is not True:
            recorded[name] = digests["sha256"]
    for role, name in declared.outside_deps.items():
        recorded[name] = receipt.inputs.artifacts.get(role, {}).get("sha256", "")
    inputs = project.input_files(declared)
    leftovers = receipt.results.get("leftovers")
    outputs = set(project.output_files(declared))
    if isinstance(leftovers, list) and not receipt.from_dvc:
        outputs -= set(map(str, leftovers))
    for name in sorted({*recorded, *inputs, *outputs}):
        path = project.root / name
        try:
            found = digest(path) if os.path.lexists(path) else None
        except UsageError as error:
            kind = "unreadable" if path.exists() else "dangling"
            details = {"source": name in receipt.inputs.sources}
            yield Finding(kind, receipt.stage, name, recorded.get(name), str(error), details)
            continue
        if found != recorded.get(name):
            added_source = name not in recorded and name in inputs and declared.is_source(name)
            is_source = name in receipt.inputs.sources or added_source
            kind = "source" if is_source else "artifact" if found else "absent"
            yield Finding(kind, receipt.stage, name, recorded.get(name), found)
    # A dep or an out that dvc.yaml has gained since, and that is not here to be listed above.
    before = receipt.inputs.declaration.get("outs", declared.file_outs)
    for name in (*declared.file_deps, *(out for out in declared.file_outs if out not in before)):
        known = any(is_within(file, [name]) for file in recorded)
        if not known and not os.path.lexists(project.root / name):
            yield Finding("unrecorded", receipt.stage, name)
