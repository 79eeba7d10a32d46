"""Reading a project's history, through the git command."""

import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from attrs import define, field, frozen

from harness.errors import UsageError
from harness.project.dvc_yaml import Project, is_within
from harness.project.paths import git_top

_CHANGE = re.compile(rb"\x01([0-9a-f]+) (\S+)\0|:+[^\0]* ([0-9a-f]{40,64}) [A-Z]+\0([^\0]*)\0")
_SIGNATURES = {
    "G": "good",
    "U": "good, by a key of unknown trust",
    "X": "good, but expired",
    "Y": "good, by an expired key",
    "R": "by a revoked key",
    "B": "BAD",
}


def plain_environment() -> dict[str, str]:
    """Inside a hook, git's variables would point a scratch checkout at the user's own index."""
    local = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
    return {name: value for name, value in os.environ.items() if name not in local}


def is_in_empty_submodule(project: Project, name: str) -> bool:
    """Git leaves an empty folder for a submodule that it has not fetched."""
    nearest = next(above for above in (project.root / name).parents if above.is_dir())
    if any(nearest.iterdir()) or (top := git_top(nearest)) is None:
        return False
    modules, path = top / ".gitmodules", re.escape(os.fsencode(nearest.relative_to(top)))
    return modules.is_file() and bool(re.search(rb"path *= *%s\s" % path, modules.read_bytes()))


class Change(NamedTuple):
    commit: str
    date: str
    path: str
    blob: str


@frozen
class Commit:
    commit: str
    date: str
    author: str
    signature: str
    subject: str


@define(slots=False)
class Git:
    """Paths are relative to `root`, which may lie below the top of the repository."""

    root: Path
    borrowed: tuple[str, ...] = ()
    """Folders of objects to read besides the repository's own."""
    _sha256: dict[str, str] = field(factory=dict)

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        # A committed folder can look like a bare repository, whose config may name commands.
        command = ["git", "-c", "safe.bareRepository=explicit", "--literal-pathspecs", *arguments]
        environment = plain_environment()
        if self.borrowed:
            environment["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = os.pathsep.join(self.borrowed)
        try:
            done = subprocess.run(
                command, cwd=self.root, input=stdin, env=environment, capture_output=True
            )
        except FileNotFoundError as error:
            raise UsageError("git is not installed") from error
        if done.returncode:
            raise UsageError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def text(self, *arguments: str) -> str:
        return os.fsdecode(self.run(*arguments)).strip()

    @functools.cached_property
    def problem(self) -> str | None:
        """Why there is no history to read, if there is none. It then reads as an empty one."""
        try:
            self.run("rev-parse", "--git-dir")
        except UsageError as error:
            return "this is not a git repository" if "not a git" in str(error) else str(error)
        return None

    @functools.cached_property
    def shallow(self) -> bool:
        return not self.problem and self.text("rev-parse", "--is-shallow-repository") == "true"

    @functools.cached_property
    def head(self) -> str | None:
        return self.commit("HEAD")

    def commit(self, revision: str) -> str | None:
        try:
            return self.text("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except UsageError:
            return None

    def require_commit(self, revision: str) -> str:
        """A git revision, or the name of a DVC experiment."""
        if self.problem:
            raise UsageError(f"{revision} is no file or folder, and {self.problem}")
        if commit := self.commit(revision):
            return commit
        named = {oid for ref, oid in self.experiments.items() if ref.endswith(f"/{revision}")}
        if len(named) == 1:
            return named.pop()
        hint = "; this clone is shallow, so try `git fetch --unshallow`" if self.shallow else ""
        raise UsageError(f"{revision} is no file, folder, git revision or experiment{hint}")

    @functools.cached_property
    def refs(self) -> dict[str, str]:
        form = "--format=%(refname) %(objectname)"
        text = "" if self.problem else self.text("for-each-ref", form)
        return dict(line.split(" ") for line in text.splitlines())

    @property
    def experiments(self) -> dict[str, str]:
        own = re.compile(r"refs/exps/[0-9a-f]{2}/")
        return {ref: oid for ref, oid in self.refs.items() if own.match(ref)}

    @functools.cached_property
    def submodules(self) -> dict[str, str]:
        """The folder of objects of each one that is checked out, by its path."""
        top = git_top(self.root)
        if top is None or not (top / ".gitmodules").is_file() or self.problem:
            return {}
        where = r'printf "%s\0%s/objects\0" "$displaypath" "$(git rev-parse --absolute-git-dir)"'
        listed = self.run("submodule", "foreach", "--quiet", "--recursive", where)
        fields = list(map(os.fsdecode, listed.split(b"\0")[:-1]))
        return dict(zip(fields[::2], fields[1::2], strict=True))

    def tree(self, commit: str, paths: Collection[str]) -> dict[str, str]:
        """The blob of each file at or below the paths, and of all in a submodule that has one."""
        entries = self.entries(commit, [*_few(paths), *self._submodules_of(paths)]) if paths else []
        return {path: oid for kind, oid, path in entries if kind == "blob"}

    def _submodules_of(self, paths: Collection[str]) -> list[str]:
        return [one for one in self.submodules if any(is_within(path, [one]) for path in paths)]

    def entries(
        self, commit: str, paths: list[str], prefix: str = ""
    ) -> Iterator[tuple[str, str, str]]:
        """Kind, object and path. A submodule is followed by its files, if its commit is here."""
        whole = ["--full-tree"] if prefix else []
        for line in self.run("ls-tree", "-r", "-z", *whole, commit, "--", *paths).split(b"\0")[:-1]:
            head, path = os.fsdecode(line).split("\t", 1)
            _, kind, oid = head.split()
            yield kind, oid, prefix + path
            if kind == "commit" and self._with_submodules.commit(oid):
                yield from self._with_submodules.entries(oid, [], f"{prefix}{path}/")

    @functools.cached_property
    def _with_submodules(self) -> "Git":
        folders = () if self.borrowed else tuple(self.submodules.values())
        return Git(self.root, folders) if folders else self

    def read(self, commit: str, path: str) -> bytes | None:
        blob = self.tree(commit, [path]).get(path)
        return dict(self.blobs([blob]))[blob] if blob else None

    def blobs(self, oids: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        request = "".join(f"{oid}\n" for oid in oids).encode()
        ask = self._with_submodules.run
        reply = ask("cat-file", "--batch", "--buffer", stdin=request) if request else b""
        position = 0
        while position < len(reply):
            start = reply.index(b"\n", position) + 1
            oid, _, *size = reply[position:start].decode().split()
            if not size:
                raise UsageError(f"git has lost the object {oid}: run `git fsck`")
            position = start + int(size[0]) + 1
            yield oid, reply[start : position - 1]

    def _digests(self, oids: Iterable[str]) -> Mapping[str, str]:
        for oid, content in self.blobs(set(oids) - self._sha256.keys()):
            self._sha256[oid] = hashlib.sha256(content).hexdigest()
        return self._sha256

    def changes(self, paths: list[str], scope: str = "--all", merges: str = "-c") -> list[Change]:
        """Each version of the paths, newest first, on every side of every merge."""
        if self.problem:
            return []
        log = self.run(
            *("log", scope, "--full-history", merges, "--root", "--raw", "-z", "--relative"),
            *("--no-abbrev", "--no-renames", "--no-follow", "--no-color", "--no-show-signature"),
            *("--format=%x01%H %cs", "--", *_few(paths)),
        )
        changes, commit, date = [], "", ""
        for header, day, blob, path in _CHANGE.findall(log):
            if header:
                commit, date = header.decode(), day.decode()
            elif blob.strip(b"0"):
                changes.append(Change(commit, date, os.fsdecode(path), blob.decode()))
        return changes

    def find_commit(
        self, sources: Mapping[str, str], likely: Iterable[str | None], scope: str = "--all"
    ) -> tuple[str | None, list[str]]:
        """One that holds these very sources; or else None, and those that no commit holds."""
        if self.problem or not sources or (scope == "HEAD" and not self.head):
            return None, sorted(sources)
        if commit := self._first_with(sources, likely):
            return commit, []
        submodules = self._submodules_of(sources)
        own = {path for path in sources if not is_within(path, submodules)}
        # The first commit to hold them all brings in one of them, against each of its parents.
        changes = self.changes([*own, *submodules], scope, "-m")
        moved = [change.commit for change in changes if change.path in submodules]
        edits = [change for change in changes if change.path in own]
        digests = self._digests(edit.blob for edit in edits)
        matching = [edit for edit in edits if digests[edit.blob] == sources[edit.path]]
        never = own - {edit.path for edit in matching}
        candidates = {} if never else dict.fromkeys([*(edit.commit for edit in matching), *moved])
        if commit := self._first_with(sources, candidates):
            return commit, []
        for path in sources.keys() - own:
            if not self._first_with({path: sources[path]}, moved):
                never.add(path)
        return None, sorted(never)

    def _first_with(self, sources: Mapping[str, str], commits: Iterable[str | None]) -> str | None:
        for commit in filter(None, commits):
            blobs = self.tree(commit, sources)
            if sources.keys() <= blobs.keys():
                digests = self._digests(blobs[path] for path in sources)
                if all(digests[blobs[path]] == sha256 for path, sha256 in sources.items()):
                    return commit
        return None

    def describe(self, commit: str) -> Commit:
        shown = "--format=%cI%x00%an <%ae>%x00%G?%x00%GS%x00%s"
        fields = self.run("log", "-1", "--no-show-signature", shown, commit, "--")
        date, author, code, signer, subject = fields.decode(errors="replace").split("\0", 4)
        # Without an allowed-signers file, git reports an SSH signature as none.
        signed = b"\ngpgsig" in self.run("cat-file", "commit", commit).partition(b"\n\n")[0]
        signature = _SIGNATURES.get(code, "present, not checked here" if signed else "none")
        signature += f" ({signer})" if signer else ""
        return Commit(commit, date, author, signature, subject.strip())


def _few(paths: Collection[str]) -> Collection[str]:
    """A command line has room for only so many; callers pick their own out of the answer."""
    return paths if len(paths) < 1000 else sorted({path.partition("/")[0] for path in paths})
