"""Reading a project's history, through the git command."""

import functools
import hashlib
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from attrs import define, field

from harness.errors import UsageError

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


class Change(NamedTuple):
    commit: str
    date: str
    path: str
    blob: str


@define(slots=False)
class Git:
    """Paths are relative to `root`, which may lie below the top of the repository."""

    root: Path
    _sha256: dict[str, str] = field(factory=dict)

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", "--literal-pathspecs", *arguments]
        try:
            done = subprocess.run(
                command, cwd=self.root, input=stdin, env=plain_environment(), capture_output=True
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
        """Why there is no history to read, if there is none."""
        try:
            self.shallow  # noqa: B018 - the cheapest question that fails outside a repository
        except UsageError as error:
            return "this is not a git repository" if "not a git" in str(error) else str(error)
        return None

    @functools.cached_property
    def shallow(self) -> bool:
        return self.text("rev-parse", "--is-shallow-repository") == "true"

    @functools.cached_property
    def head(self) -> str | None:
        return None if self.problem else self.commit("HEAD")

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
        lines = self.text("for-each-ref", "--format=%(refname) %(objectname)").splitlines()
        return dict(line.split(" ") for line in lines)

    @property
    def experiments(self) -> dict[str, str]:
        own = re.compile(r"refs/exps/[0-9a-f]{2}/")
        return {ref: oid for ref, oid in self.refs.items() if own.match(ref)}

    def tree(self, commit: str, paths: Iterable[str]) -> dict[str, str]:
        """The blob of each file at or below the paths."""
        paths = list(paths)
        listed = self.run("ls-tree", "-r", "-z", commit, "--", *_few(paths)) if paths else b""
        entries = (os.fsdecode(line).split("\t", 1) for line in listed.split(b"\0")[:-1])
        return {path: head.split()[2] for head, path in entries if head.split()[1] == "blob"}

    def read(self, commit: str, path: str) -> bytes | None:
        blob = self.tree(commit, [path]).get(path)
        return dict(self.blobs([blob]))[blob] if blob else None

    def blobs(self, oids: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        request = "".join(f"{oid}\n" for oid in oids).encode()
        reply = self.run("cat-file", "--batch", "--buffer", stdin=request) if request else b""
        position = 0
        while position < len(reply):
            start = reply.index(b"\n", position) + 1
            oid, _, *size = reply[position:start].decode().split()
            if not size:
                raise UsageError(f"git has lost the object {oid}: run `git fsck`")
            position = start + int(size[0]) + 1
            yield oid, reply[start : position - 1]

    def sha256(self, oids: Iterable[str]) -> Mapping[str, str]:
        for oid, content in self.blobs(set(oids) - self._sha256.keys()):
            self._sha256[oid] = hashlib.sha256(content).hexdigest()
        return self._sha256

    def changes(
        self, paths: Iterable[str], scope: str = "--all", merges: str = "-c"
    ) -> list[Change]:
        """Each version of the paths, newest first, on every side of every merge."""
        log = self.run(
            *("log", scope, "--full-history", merges, "--root", "--raw", "-z", "--relative"),
            *("--no-abbrev", "--no-renames", "--no-follow", "--no-color", "--no-show-signature"),
            *("--format=%x01%H %cs", "--", *_few(list(paths))),
        )
        changes, commit, date = [], "", ""
        for header, day, blob, path in _CHANGE.findall(log):
            if header:
                commit, date = header.decode(), day.decode()
            elif blob.strip(b"0"):
                changes.append(Change(commit, date, os.fsdecode(path), blob.decode()))
        return changes

    def describe(self, commit: str) -> dict[str, str]:
        shown = "--format=%cI%x00%an <%ae>%x00%G?%x00%GS%x00%s"
        fields = self.run("log", "-1", "--no-show-signature", shown, commit, "--")
        date, author, code, signer, subject = fields.decode(errors="replace").split("\0", 4)
        # Without an allowed-signers file, git reports an SSH signature as none.
        signed = b"\ngpgsig" in self.run("cat-file", "commit", commit).partition(b"\n\n")[0]
        signature = _SIGNATURES.get(code, "present, not checked here" if signed else "none")
        return {
            "commit": commit,
            "date": date,
            "author": author,
            "signature": f"{signature} ({signer})" if signer else signature,
            "subject": subject.strip(),
        }


def _few(paths: list[str]) -> list[str]:
    """A command line has room for only so many; callers pick their own out of the answer."""
    return paths if len(paths) < 1000 else sorted({path.partition("/")[0] for path in paths})
