"""Which of a run's files DVC tracks, and the hashes by which it knows them."""

import functools
import posixpath
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from attrs import frozen

from harness.identity.cache import remembered
from harness.identity.files import digest_file, read_limited
from harness.identity.shards import folder_of, is_glob, is_present, is_shard, list_input, split_glob
from harness.project import lockfile
from harness.project.dvc_yaml import Declaration, Project, is_within
from harness.project.dvcignore import dvc_root
from harness.project.lockfile import LOCK_FILE, POINTER_SUFFIX, Lock, Tracked


@frozen
class Place:
    """An out or an input, or the part of one, that DVC would bring."""

    key: str
    """Its name in the receipt: a path, or a role and the path below it."""
    path: str
    tracked: Tracked
    """The same path, or a folder above it."""


@frozen(slots=False)
class Tracking:
    project: Project

    def places(self, key: str, path: str) -> Iterator[Place]:
        is_pattern = is_glob(self.project.root / path)
        for tracked in self._near(path):
            if is_pattern and is_shard(tracked.path, path):
                below = posixpath.relpath(tracked.path, folder_of(path))
                yield Place(f"{key}/{below}", tracked.path, tracked)
            elif is_within(tracked.path, [path]):
                below = posixpath.relpath(tracked.path, path)
                yield Place(posixpath.normpath(f"{key}/{below}"), tracked.path, tracked)
            elif is_within(path, [tracked.path]):
                yield Place(key, path, tracked)

    def hash_of(self, name: str, *, cached: bool = False) -> str:
        path = Path(posixpath.normpath(self.project.root / name))  # as DVC names its files
        files = self.project.dvcignore.walk(path) if path.is_dir() else list_input(path)
        folder = split_glob(path)[0] if is_glob(path) else path

        def read() -> str:
            if not folder.is_dir():
                return digest_file(path, "md5")
            within = {file.relative_to(folder).as_posix(): file for file in files}
            return folder_hash({name: digest_file(file, "md5") for name, file in within.items()})

        return remembered(f"dvc {path}", sorted(map(str, files)), read) if cached else read()

    @functools.cached_property
    def lock(self) -> Lock:
        return Lock.read(self.project.root)

    def _near(self, path: str) -> Iterator[Tracked]:
        root, parents = self.project.root, lockfile.with_parents(path)
        below = (root / path).rglob(f"?*{POINTER_SUFFIX}")
        if is_glob(root / path):
            below = (root / folder_of(path)).rglob(f"?*{POINTER_SUFFIX}")
        names = [*(name + POINTER_SUFFIX for name in parents), *map(self.project.relative, below)]
        for name in names:
            if (root / name).is_file():
                yield from lockfile.parse_pointer(read_limited(root / name), name)
        yield from self._outs(self.project, self.lock)
        for folder in parents:
            if folder != "." and (root / folder / LOCK_FILE).is_file():
                lock = Lock.read(root / folder, self.project.relative(root / folder / LOCK_FILE))
                yield from self._outs(Project(root / folder), lock)

    def _outs(self, pipeline: Project, lock: Lock) -> Iterator[Tracked]:
        name = self.project.relative(pipeline.root / LOCK_FILE)
        for declared in pipeline.stages.values():
            stage = declared.name if pipeline is self.project else None
            for out, md5 in lock.outs.get(declared.address, {}).items():
                path = self.project.relative(pipeline.root / declared.wdir / out)
                yield Tracked(path, md5, name, stage)


def dvc_hashes(
    project: Project,
    declared: Declaration,
    roles: Mapping[str, Path],
    written: Collection[str],
    sources: Collection[str],
) -> dict[str, str]:
    """So that `verify` can hold dvc.lock and .dvc files to the receipt when the files are absent.

    Outside DVC, an out is hashed for a later `dvc add`, unless it holds more than was `written`:
    a log would change the receipt on each run.
    """
    if dvc_root(project.root) is None:
        return {}
    tracking = Tracking(project)
    paths = {
        out: out
        for out in declared.file_outs
        if (declared.address and not declared.ignores(out))
        or all(name in written for name in project.files_under([out]))
    }
    inputs = {dep: dep for dep in declared.file_deps}
    inputs |= {role: project.relative(path) for role, path in roles.items()}
    for place in (place for item in inputs.items() for place in tracking.places(*item)):
        maker = project.stages.get(place.tracked.stage or "")
        # A maker's own receipt has the hash. It is repeated for code that is in no commit, such
        # as an adapter's chat template: see `Receipt.committable_sources`.
        has_code = any(is_within(name, [place.path]) for name in sources)
        unrecorded = not maker or maker.receipt not in maker.outs
        if unrecorded or (has_code and not (maker and is_within(place.path, maker.uncached))):
            paths[place.key] = place.path
    return {
        key: tracking.hash_of(path, cached=True)
        for key, path in paths.items()
        if is_present(project.root / path)
    }


def folder_hash(files: Mapping[str, str]) -> str:
    from dvc_data.hashfile.tree import Tree

    tree = Tree.from_list({"md5": md5, "relpath": name} for name, md5 in files.items())
    tree.digest()
    return tree.oid
