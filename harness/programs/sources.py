"""The code that a child runs: the scripts that its command names, and what its Pythons import."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, takewhile
from pathlib import Path

from attrs import field, frozen

from harness.errors import HarnessError
from harness.identity.files import digest_file
from harness.receipts.command import OUTSIDE
from harness.receipts.imports import belongs_to, is_installed, require_fresh_bytecode
from harness.receipts.project import Declaration, Project, is_code, is_within

_CHILD_SITE = str(Path(__file__).with_name("child_site"))
_BETWEEN_WORDS = re.compile(r"""[\s;&|()'"]+""")


def named_scripts(project: Project, command: Sequence[str], outs: Sequence[str]) -> list[str]:
    """A script that the command names is a source, even if nobody says so."""
    program = shutil.which(command[0])
    # What follows `-c` may be a shell's own command line.
    within = [
        word
        for flag, script in pairwise(command)
        if re.fullmatch(r"-[a-z]*c", flag)
        for word in _BETWEEN_WORDS.split(script)
        if word.startswith("./") or word.endswith((".sh", ".bash"))
    ]
    # Unlike Path, os.path takes an argument that is too long to be a file name.
    files = [word for word in (*command, *within) if os.path.isfile(word)]  # noqa: PTH113
    scripts = [*filter(None, [program]), *filter(_is_script, files)]
    names = dict.fromkeys(map(project.relative, scripts))
    return [
        name
        for name in names
        if belongs_to(project, Path(os.path.normpath(project.root / name)))
        and not is_within(name, outs)
        and not any((above / "pyvenv.cfg").exists() for above in (project.root / name).parents[:2])
    ]


def _is_script(path: str) -> bool:
    if is_code(path) or not os.access(path, os.R_OK):
        return is_code(path)
    with Path(path).open("rb") as stream:
        return stream.read(2) == b"#!"


@frozen
class Imported:
    """What the child's Pythons ran, beyond what was declared."""

    observed: bool
    """Has any Python reported? One that is started with -I, or another PYTHONPATH, does not."""
    sources: dict[str, str] = field(factory=dict)
    untracked: dict[str, str] = field(factory=dict)
    """Code that git ignores. It counts as an artifact, for no commit can hold it."""
    unrecorded: set[str] = field(factory=set)


@frozen
class ImportLog:
    project: Project
    folder: Path
    started_ns: int

    @property
    def variables(self) -> dict[str, str]:
        path = [_CHILD_SITE, os.environ.get("PYTHONPATH")]
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "HARNESS_CODE_LOG": str(self.folder),
            "HARNESS_PROJECT": str(self.project.root),
        }

    def command(self, words: Sequence[str]) -> list[str]:
        """`env PYTHONPATH=src python ...` would take our folder off the path again."""
        if Path(words[0]).name != "env":
            return list(words)
        ours = f"PYTHONPATH={_CHILD_SITE}{os.pathsep}"
        settings = list(takewhile(re.compile(r"\w+=").match, words[1:]))
        kept = (re.sub(r"^PYTHONPATH=(?=.)", lambda _: ours, setting) for setting in settings)
        return [words[0], *kept, *words[1 + len(settings) :]]

    def read(self, declared: Declaration, known: set[str]) -> Imported:
        project, found, ran = self.project, Imported(any(self.folder.iterdir())), {}
        for path, changed_ns in self._entries():
            name = project.relative(path)
            if belongs_to(project, path):
                if name in known:
                    require_fresh_bytecode(project, name)
                elif not is_within(name, declared.outs):
                    ran[name] = changed_ns
            elif not is_installed(project, path) and changed_ns < self.started_ns:
                found.unrecorded.add(OUTSIDE + path.name)
        ignored = _ignored_by_git(project, list(ran))
        for name, changed_ns in sorted(ran.items()):
            path, is_new = project.root / name, changed_ns >= self.started_ns
            as_it_ran = path.is_file() and path.stat().st_ctime_ns == changed_ns
            if not (as_it_ran or is_new):
                raise HarnessError(f"{name} changed while it ran, so it has no receipt; run again")
            if not as_it_ran or (is_new and name in ignored):  # the command generated it
                found.unrecorded.add(name)
            else:
                require_fresh_bytecode(project, name)
                (found.untracked if name in ignored else found.sources)[name] = digest_file(path)
        return found

    def _entries(self) -> Iterator[tuple[Path, int]]:
        """The oldest version of a file comes last."""
        entries = {e for log in self.folder.iterdir() for e in log.read_bytes().split(b"\0")[:-1]}
        for entry in sorted(entries, reverse=True):
            changed_ns, _, path = os.fsdecode(entry).partition(" ")
            yield Path(path), int(changed_ns)


@contextmanager
def logging_imports(project: Project) -> Iterator[ImportLog]:
    # A process that outlives the command may still be logging.
    with tempfile.TemporaryDirectory(dir=project.scratch(), ignore_cleanup_errors=True) as folder:
        # By the clock of the project's own file system, which may be another machine's.
        yield ImportLog(project, Path(folder), Path(folder).stat().st_ctime_ns)


def _ignored_by_git(project: Project, names: Sequence[str]) -> set[str]:
    if not names or shutil.which("git") is None:
        return set()
    done = subprocess.run(
        ["git", "check-ignore", "--no-index", "--stdin", "-z"],
        cwd=project.root,
        input=b"\0".join(map(os.fsencode, names)),
        capture_output=True,
    )
    return set(map(os.fsdecode, done.stdout.split(b"\0")))
