"""A replay's scratch checkout, and the recorded inputs that git does not bring into it."""

import os
import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path

from harness.errors import UsageError
from harness.identity.files import digest_file
from harness.receipts.checks import Reader, check_named
from harness.receipts.finding import Finding
from harness.receipts.named import BASE
from harness.receipts.params import flatten
from harness.receipts.places import ORIGIN_NOTE
from harness.receipts.project import Declaration, Project, is_outside, is_within
from harness.receipts.receipt import Receipt
from harness.review.fetch import Fetcher
from harness.review.get import locate
from harness.review.git import Git
from harness.review.history import Sighting
from harness.review.reading import files_of
from harness.review.report import Report
from harness.review.sides import Side


def check_out(fetcher: Fetcher, commit: str) -> Project:
    """A clone that borrows the objects leaves nothing in the repository, even if we are killed."""
    git, folder = fetcher.git, fetcher.scratch / "checkout"
    objects = git.root / git.text("rev-parse", "--git-path", "objects")
    folder.mkdir()
    clone = Git(folder)
    clone.run("init", "-q", f"--object-format={git.text('rev-parse', '--show-object-format')}")
    (folder / ".git/objects/info/alternates").write_text(f"{objects.resolve()}\n")
    (folder / ORIGIN_NOTE).write_bytes(os.fsencode(git.text("rev-parse", "--show-toplevel")))
    if git.shallow:
        shutil.copy(git.root / git.text("rev-parse", "--git-path", "shallow"), folder / ".git")
    clone.run("checkout", "-q", "--detach", commit)
    return Project((folder / git.text("rev-parse", "--show-prefix")).resolve())


def bring_inputs(
    scratch: Project,
    old: Side,
    needed: list[Declaration],
    targets: list[Declaration],
    held: list[Declaration],
    report: Report,
) -> bool:
    """Restore the recorded files. False if an earlier stage has to make some of them again."""
    complete, as_recorded = True, {step.name for step in held}
    remade = [out for step in targets for out in step.outs]
    producible = [out for step in needed if step not in held for out in step.outs]
    names = {*(step.name for step in needed), *(name for step in needed for name in step.upstream)}
    for receipt in (old.receipts[name] for name in sorted(names & old.receipts.keys())):
        files = receipt.outputs if receipt.stage in as_recorded else files_of(receipt)
        if receipt.stage not in as_recorded:
            report.remarks += _other_sources(scratch, receipt, producible)
        for name, digests in files.items():
            if is_within(name, remade) or os.path.lexists(scratch.root / name):
                continue
            if _restore(scratch, old, receipt, name, digests["sha256"]):
                continue
            if is_within(name, producible):
                complete = False
            else:
                report.findings.append(Finding("absent", receipt.stage, name, digests["sha256"]))
        if receipt.stage in scratch.stages:
            report.findings += _bring_named(scratch, old, receipt, producible)
    return complete


def _other_sources(scratch: Project, receipt: Receipt, producible: list[str]) -> Iterator[Finding]:
    for name, sha256 in receipt.inputs.sources.items():
        source = scratch.root / name
        if not (
            is_within(name, producible) or (source.is_file() and digest_file(source) == sha256)
        ):
            yield Finding("other-source", receipt.stage, name, sha256)


def _bring_named(
    scratch: Project, old: Side, receipt: Receipt, producible: list[str]
) -> Iterator[Finding]:
    """They are read where they lie. A file that has changed there may still be in DVC's cache."""
    declared = scratch.stages[receipt.stage]
    on_hub = flatten(receipt.inputs.config).get("model.revision") is not None
    for finding in check_named(scratch, receipt, declared, Reader.of_cache()):
        path = finding.details["path"]
        if path is None or (finding.kind, finding.name, on_hub) == ("absent", BASE, True):
            continue  # the diff tells of other params, and the stage fetches a hub model
        name = posixpath.normpath(posixpath.join(declared.wdir, path))
        inside = not (is_outside(name) or name.startswith("~") or finding.name == BASE)
        if inside and is_within(name, producible):
            continue
        if not (inside and _restore(scratch, old, receipt, name, finding.expected)):
            details = {"path": path, "other": finding.kind != "absent"}
            yield Finding("absent", receipt.stage, finding.name, finding.expected, None, details)


def _restore(scratch: Project, old: Side, receipt: Receipt, name: str, sha256: str) -> bool:
    copy: Path = scratch.root / name
    if not copy.resolve().is_relative_to(scratch.root):
        raise UsageError(f"{name} leaves the project through a link")
    path = locate(old.fetcher, Sighting(receipt, commit=old.commit), name, sha256)
    if path:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return path is not None
