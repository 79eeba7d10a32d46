"""The code that a run's child processes import, as each of their Pythons logs it."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from harness.errors import HarnessError
from harness.identity.files import digest_file
from harness.project.dvc_yaml import Project, is_within
from harness.receipts.command import OUTSIDE
from harness.recording.child_site import sitecustomize
from harness.recording.imports import belongs_to, is_installed, require_fresh_bytecode
from harness.recording.notices import say_deps_to_add
from harness.recording.run import Run

_CHILD_SITE = str(Path(sitecustomize.__file__).parent)

# A forked worker does not start Python again.
os.register_at_fork(after_in_child=sitecustomize.start)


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

    @property
    def has_reports(self) -> bool:
        """A Python that is started with -I, or with another PYTHONPATH, makes none."""
        return any(self.folder.iterdir())

    @contextmanager
    def in_environment(self) -> Iterator[None]:
        before = {name: os.environ.get(name) for name in self.variables}
        os.environ.update(self.variables)
        try:
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})

    def command(self, words: Sequence[str]) -> list[str]:
        """`env PYTHONPATH=src python ...` would take our folder off the path again."""
        if Path(words[0]).name != "env":
            return list(words)
        ours = f"PYTHONPATH={_CHILD_SITE}{os.pathsep}"
        settings = list(takewhile(re.compile(r"\w+=").match, words[1:]))
        kept = (re.sub(r"^PYTHONPATH=(?=.)", lambda _: ours, setting) for setting in settings)
        return [words[0], *kept, *words[1 + len(settings) :]]

    def entries(self) -> Iterator[tuple[Path, int]]:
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


def record_child_imports(run: Run[Any], log: ImportLog) -> None:
    """Add to the run's inputs what its children's Pythons ran, beyond what was declared."""
    project, declared = run._project, run._declared
    sources, artifacts = dict(run.inputs.sources), dict(run.inputs.artifacts)
    ran, unrecorded = _undeclared_code(run, log)
    ignored = _ignored_by_git(project, list(ran))
    for name, changed_ns in sorted(ran.items()):
        path, is_new = project.root / name, changed_ns >= log.started_ns
        as_it_ran = path.is_file() and path.stat().st_ctime_ns == changed_ns
        if not (as_it_ran or is_new):
            raise HarnessError(f"{name} changed while it ran, so it has no receipt; run again")
        if not as_it_ran or (is_new and name in ignored):  # the command generated it
            unrecorded.add(name)
            continue
        require_fresh_bytecode(project, name)
        if name in ignored:  # it counts as an artifact, for no commit can hold it
            artifacts[name] = {"sha256": digest_file(path)}
        else:
            sources[name] = digest_file(path)
    run.inputs = evolve(run.inputs, sources=sources, artifacts=artifacts)
    if unrecorded:
        run.omitted["code"] = sorted(unrecorded)
    if declared.address:
        say_deps_to_add(project.stages[declared.name], {*sources, *ran.keys() - unrecorded})


def _undeclared_code(run: Run[Any], log: ImportLog) -> tuple[dict[str, int], set[str]]:
    """That of the project, with the ctime that it had as it ran; and that from elsewhere."""
    project, declared, inputs = run._project, run._declared, run.inputs
    ran, elsewhere = {}, set()
    for path, changed_ns in log.entries():
        name = project.relative(path)
        if is_within(name, declared.outside_deps.values()):
            continue
        if belongs_to(project, path):
            if name in inputs.sources or name in inputs.artifacts:
                require_fresh_bytecode(project, name)
            elif not is_within(name, declared.outs):
                ran[name] = changed_ns
            continue
        # A package of the runtime is on record wherever it lies, as when it is installed editable.
        watched = any(folder in inputs.runtime["packages"] for folder in path.parts[:-1])
        if changed_ns < log.started_ns and not (watched or is_installed(project, path)):
            elsewhere.add(OUTSIDE + path.name)
    return ran, elsewhere


def _ignored_by_git(project: Project, names: Sequence[str]) -> set[str]:
    def ask(*arguments: str, paths: Sequence[str] = ()) -> set[str]:
        given = b"\0".join(map(os.fsencode, paths))
        command = ["git", *arguments, "-z"]
        done = subprocess.run(command, cwd=project.root, input=given, capture_output=True)
        return set(map(os.fsdecode, done.stdout.split(b"\0")[:-1]))

    if not names or shutil.which("git") is None:
        return set()
    # With the index, check-ignore refuses a path in a submodule.
    matching = ask("check-ignore", "--no-index", "--stdin", paths=names)
    return matching and matching - ask("ls-files", "--recurse-submodules")
