"""A replay's scratch checkout, and the recorded inputs that git does not bring into it."""

import os
import posixpath
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ruamel.yaml import YAML

from harness.errors import UsageError
from harness.identity.files import digest_file
from harness.identity.shards import folder_of, is_glob
from harness.project.dvc_yaml import Declaration, Project, is_outside, is_within
from harness.project.params import PARAMS_FILE, flatten, select_params
from harness.project.paths import ORIGIN_NOTE, git_top
from harness.project.used_params import TRAIN_DATA
from harness.receipts.checks import Reader, check_external
from harness.receipts.external_inputs import BASE, SPLITS
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.review.diff.sides import Side
from harness.review.reading import files_of
from harness.review.report import Report
from harness.review.restore.get import locate, locate_role
from harness.review.storage.fetch import Fetcher
from harness.review.storage.git import Git, is_in_empty_submodule
from harness.review.storage.history import HistoryEntry

Steps = Collection[Declaration]


def check_out(fetcher: Fetcher, commit: str) -> Project:
    """A clone that borrows the objects leaves nothing in the repository, even if we are killed."""
    git, folder = fetcher.git, fetcher.scratch / "checkout"
    objects = git.root / git.text("rev-parse", "--git-path", "objects")
    folder.mkdir()
    clone = Git(folder)
    clone.run("init", "-q", f"--object-format={git.text('rev-parse', '--show-object-format')}")
    borrowed = [objects.resolve(), *git.submodules.values()]
    (folder / ".git/objects/info/alternates").write_text("".join(f"{one}\n" for one in borrowed))
    (folder / ORIGIN_NOTE).write_bytes(os.fsencode(git.text("rev-parse", "--show-toplevel")))
    if git.shallow:
        shutil.copy(git.root / git.text("rev-parse", "--git-path", "shallow"), folder / ".git")
    clone.run("checkout", "-q", "--detach", commit)
    # Submodules, as plain files. One whose commit is not here stays empty: see `_other_sources`.
    for kind, oid, path in list(clone.entries(commit, [])):
        if kind == "commit" and clone.commit(oid):
            clone.run("update-index", "--force-remove", path)
            clone.run("read-tree", "-u", f"--prefix={path}/", oid)
    return Project((folder / git.text("rev-parse", "--show-prefix")).resolve())


def move_to_the_cpu(scratch: Project) -> None:
    """For a machine with no GPU. Only a portable run gives the same bits there."""
    if select_params(scratch.root, ["runtime.portable"]).get("runtime.portable") is True:
        params = YAML().load(path := inside_checkout(scratch, PARAMS_FILE))
        params["runtime"]["device"] = "cpu"
        YAML().dump(params, path)


def bring_inputs(
    scratch: Project, old: Side, needed: Steps, targets: Steps, held: Steps, report: Report
) -> bool:
    """Restore the recorded files. False if an earlier stage has to make some of them again."""
    complete, fetcher, as_recorded = True, old.fetcher, {step.name for step in held}
    remade = [out for step in targets for out in step.outs]
    producible = [out for step in needed if step not in held for out in step.outs]
    names = {*(step.name for step in needed), *(name for step in needed for name in step.upstream)}
    for receipt in (old.receipts[name] for name in sorted(names & old.receipts.keys())):
        seen = HistoryEntry(receipt, commit=old.commit)
        files = receipt.outputs if receipt.stage in as_recorded else files_of(receipt)
        if receipt.stage not in as_recorded:
            for name in receipt.inputs.sources.keys() - receipt.committable_sources.keys():
                if not os.path.lexists(scratch.root / name):
                    _place(scratch, name, locate(fetcher, seen, name, receipt.inputs.sources[name]))
            for finding in _other_sources(scratch, receipt, producible):
                (report.findings if finding.kind == "absent" else report.remarks).append(finding)
        for name, digests in files.items():
            if is_within(name, remade) or os.path.lexists(scratch.root / name):
                continue
            if _place(scratch, name, locate(fetcher, seen, name, digests["sha256"])):
                continue
            if is_within(name, producible):
                complete = False
            else:
                report.findings.append(Finding("absent", receipt.stage, name, digests["sha256"]))
        if receipt.stage in scratch.stages:
            report.findings += _bring_external(scratch, fetcher, seen, producible)
            _bring_neighbours(scratch, fetcher, seen)
    if any(TRAIN_DATA in step.outs for step in needed):
        report.findings += _bring_held_out(scratch, old, names, producible)
    return complete


def _bring_held_out(
    scratch: Project, old: Side, brought: Collection[str], producible: list[str]
) -> Iterator[Finding]:
    """They are no input of a training, but the probe needs them, and it may look at one."""
    for name in sorted((old.receipts.keys() & scratch.stages.keys()) - {*brought}):
        if old.receipts[name].roles.keys() <= {*SPLITS}:
            seen = HistoryEntry(old.receipts[name], commit=old.commit)
            for finding in _bring_external(scratch, old.fetcher, seen, producible):
                if finding.name != "data.train" and not finding.details["other"]:
                    yield finding


def _other_sources(scratch: Project, receipt: Receipt, producible: list[str]) -> Iterator[Finding]:
    for name, sha256 in receipt.inputs.sources.items():
        source = scratch.root / name
        if is_within(name, producible) or (source.is_file() and digest_file(source) == sha256):
            continue
        if is_in_empty_submodule(scratch, name):
            yield Finding("absent", receipt.stage, name, sha256, details={"submodule": True})
        else:
            yield Finding("other-source", receipt.stage, name, sha256)


def _bring_external(
    scratch: Project, fetcher: Fetcher, seen: HistoryEntry, producible: list[str]
) -> Iterator[Finding]:
    """They are read where they lie. One that is absent or has changed there may be DVC's."""
    receipt, declared = seen.receipt, scratch.stages[seen.receipt.stage]
    on_hub = flatten(receipt.inputs.config).get("model.revision") is not None
    for finding in check_external(scratch, receipt, declared, Reader.of_cache()):
        path = finding.details["path"]
        if path is None or (finding.kind, finding.name, on_hub) == ("absent", BASE, True):
            continue  # the diff tells of other params, and the stage fetches a hub model
        name = posixpath.normpath(posixpath.join(declared.wdir, path))
        inside = not (is_outside(name) or name.startswith("~"))
        if inside and is_within(name, producible):
            continue
        source = locate_role(fetcher, seen, finding.name) if inside else None
        if source and source.is_dir() and is_glob(scratch.root / name):
            name = folder_of(name)
        if not (source and _place(scratch, name, source)):
            details = {"path": path, "other": finding.kind != "absent"}
            yield Finding("absent", receipt.stage, finding.name, finding.expected, None, details)


def _bring_neighbours(scratch: Project, fetcher: Fetcher, seen: HistoryEntry) -> None:
    """Deps beside a project that is a subfolder of its repository."""
    repository = Project(git_top(scratch.root) or scratch.root)
    for role, path in scratch.stages[seen.receipt.stage].outside_deps.items():
        name = repository.relative(scratch.root / path)
        is_lacking = not (is_outside(name) or os.path.lexists(repository.root / name))
        if is_lacking and role in seen.receipt.inputs.artifacts:
            _place(repository, name, locate_role(fetcher, seen, role))


def _place(scratch: Project, name: str, source: Path | None) -> bool:
    copy = inside_checkout(scratch, name)
    if source and source.is_dir():
        shutil.copytree(source, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    elif source:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    return source is not None


def inside_checkout(scratch: Project, name: str) -> Path:
    if not (path := scratch.root / name).resolve().is_relative_to(scratch.root):
        raise UsageError(f"{name} leaves the project through a link")
    return path
