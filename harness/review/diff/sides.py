"""One side of a diff: a revision, the working tree, a folder of receipts, a receipt, or weights."""

from pathlib import Path

from attrs import define, field

from harness.errors import UsageError
from harness.identity.artifacts import has_weights
from harness.project.dvc_yaml import RECEIPTS, Project, is_receipt
from harness.receipts.findings import Finding
from harness.receipts.receipt import Receipt
from harness.review.reading import decode_or_find, read_or_find
from harness.review.storage.fetch import Fetcher

WORKING_TREE = "the working tree"


@define
class Side:
    label: str
    fetcher: Fetcher
    commit: str | None = None
    root: Path | None = None
    """Where its files may lie, if that is not this project."""
    single: bool = False
    weights: Path | None = None
    receipts: dict[str, Receipt] = field(factory=dict)
    problems: list[Finding] = field(factory=list)

    def add(self, read: Receipt | Finding) -> None:
        if isinstance(read, Finding):
            read.details["side"] = self.label
            self.problems.append(read)
        elif self.receipts.setdefault(read.stage, read).id != read.id:
            raise UsageError(f"{self.label} has several receipts of {read.stage}: name one of them")

    def path(self, name: str, sha256: str) -> Path | None:
        if self.root and self.fetcher.has_digest(self.root / name, sha256):
            return self.root / name
        return self.fetcher.find(name, sha256, self.commit)


def open_sides(
    project: Project, fetcher: Fetcher, first: str | None, second: str | None
) -> tuple[Side, Side]:
    git = fetcher.git
    if first is None and git.problem:
        raise UsageError(f"{git.problem}: name two folders of receipts to compare")
    if first and second is None and ".." in first and not Path(first).exists():
        return _open_range(fetcher, first)
    if first is None and not git.head:
        old = Side("HEAD, which has no commit", fetcher)
    else:
        old = _open(project, fetcher, first) if first else at_revision(fetcher, "HEAD")
    if second is not None:
        return old, _open(project, fetcher, second)
    return old, in_folder(fetcher, project.root / RECEIPTS, WORKING_TREE)


def at_revision(fetcher: Fetcher, revision: str, label: str | None = None) -> Side:
    git = fetcher.git
    side = Side(label or revision, fetcher, commit := git.require_commit(revision))
    blobs = {name: oid for name, oid in git.tree(commit, [RECEIPTS]).items() if is_receipt(name)}
    contents = dict(git.blobs(blobs.values()))
    for name, oid in blobs.items():
        side.add(decode_or_find(contents[oid], name))
    return side


def in_folder(fetcher: Fetcher, folder: Path, label: str) -> Side:
    side = Side(label, fetcher, root=folder.absolute().parent)
    for path in sorted(folder.glob("*.json")):
        side.add(read_or_find(Project(folder.absolute().parent), path))
    return side


def _open(project: Project, fetcher: Fetcher, given: str) -> Side:
    path = Path(given)
    if not path.exists() and not path.is_symlink():
        return at_revision(fetcher, given)
    if has_weights(path):
        return Side(given, fetcher, weights=path)
    if not path.is_dir():
        side = Side(given, fetcher, root=path.absolute().parent.parent, single=True)
        side.add(read_or_find(project, path))
        return side
    side = in_folder(fetcher, path / RECEIPTS if (path / RECEIPTS).is_dir() else path, given)
    if side.receipts:
        return side
    if fetcher.git.commit(given):  # a branch may be named like a folder
        return at_revision(fetcher, given)
    if not side.problems:
        raise UsageError(f"{given} holds no receipts and no .safetensors file")
    return side


def _open_range(fetcher: Fetcher, given: str) -> tuple[Side, Side]:
    dots = "..." if "..." in given else ".."
    old, new = (name or "HEAD" for name in given.split(dots, 1))
    git, start = fetcher.git, old
    if dots == "...":
        commits = git.require_commit(old), git.require_commit(new)
        try:
            start = git.text("merge-base", *commits)
        except UsageError:
            hint = ": this clone is shallow, so run `git fetch --unshallow`" if git.shallow else ""
            raise UsageError(f"{old} and {new} have no common ancestor{hint}") from None
    return at_revision(fetcher, start, old), at_revision(fetcher, new)
