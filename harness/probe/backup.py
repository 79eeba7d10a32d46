"""A finished training, backed up before DVC deletes it, so that `harness keep` can put it back."""

import shutil
from pathlib import Path

from harness.errors import HarnessError
from harness.identity.files import digest_file, write_atomically
from harness.project.dvc_yaml import RECEIPTS, Project, receipt_name
from harness.receipts.codec import encode
from harness.receipts.receipt import Receipt
from harness.receipts.store import current_paths, read_if_intact
from harness.recording.locking import is_running

_BACKUPS = ".harness/aside"


def back_up(project: Project, receipt: Receipt) -> None:
    """Its outputs, and the current receipts. Its own comes last, and marks the copy as whole."""
    discard(project, receipt.stage)
    project.scratch()
    folder, own = _folder(project, receipt.stage), receipt_name(receipt.stage)
    others = {project.relative(path) for path in current_paths(project)} - {own}
    for name in (*receipt.outputs, *others):
        _copy(project.root / name, folder / name)
    write_atomically(folder / own, encode(receipt))


def discard(project: Project, stage: str) -> None:
    shutil.rmtree(_folder(project, stage), ignore_errors=True)


def backed_up_run(project: Project, stage: str) -> Receipt | None:
    return read_if_intact(_folder(project, stage) / receipt_name(stage))


def backed_up_receipts(project: Project) -> list[Path]:
    return sorted((project.root / _BACKUPS).glob(f"*/{RECEIPTS}/*.json"))


def was_displaced(project: Project, run: Receipt) -> bool:
    """Has DVC begun to run the stage again, and not finished?"""
    path = project.receipt_path(run.stage)
    if not path.exists():
        return True
    current = read_if_intact(path)
    gone = not all((project.root / name).exists() for name in run.outputs)
    return gone and current is not None and current.id == run.id


def put_back(project: Project) -> list[Receipt]:
    """Only over a rerun that has no receipt, so nothing finished is ever replaced."""
    stages = sorted(folder.name for folder in (project.root / _BACKUPS).glob("*"))
    runs = [run for stage in stages if (run := backed_up_run(project, stage))]
    displaced = [run for run in runs if was_displaced(project, run)]
    for run in displaced:
        _put_back(project, run)
    return displaced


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
