"""The code that a run imports: in its own process, and in its children, whose Pythons log it.

DVC does not rerun on an undeclared import, so a stage may not make one.
"""

import contextlib
import functools
import marshal
import os
import re
import shutil
import site
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import cache_from_source
from itertools import takewhile
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from harness.errors import HarnessError
from harness.identity.files import digest_file
from harness.project.dvc_yaml import Declaration, Project, is_within
from harness.receipts.redaction import OUTSIDE
from harness.recording.child_site import sitecustomize
from harness.recording.notices import say_deps_to_add
from harness.recording.run import Run

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_CHILD_SITE = str(Path(sitecustomize.__file__).parent)

# A forked worker does not start Python again.
os.register_at_fork(after_in_child=sitecustomize.start)


def belongs_to(project: Project, file: Path) -> bool:
    """Inside the project, and not in a Python installation that happens to lie there."""
    return file.is_relative_to(project.root) and not _is_installed(project, file)


def _is_installed(project: Project, file: Path) -> bool:
    """Or compiled by an installed package, into its cache."""
    if _is_in_a_compilers_cache(file):
        return True
    inside = file.is_relative_to(project.root)
    if not _INSTALL_FOLDERS.isdisjoint(file.parts[len(project.root.parts) * inside :]):
        return True
    if not inside and any(file.is_relative_to(folder) for folder in _pip_targets(*sys.path)):
        return True
    prefixes = map(Path, (sys.prefix, sys.base_prefix, site.getuserbase()))
    # A project may itself lie in an installation's folder, as under /usr/src.
    return any(
        file.is_relative_to(prefix) and not (inside and project.root.is_relative_to(prefix))
        for prefix in prefixes
    )


def _is_in_a_compilers_cache(file: Path) -> bool:
    named = filter(None, map(os.environ.get, ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")))
    is_default = any(part == ".triton" or part.startswith("torchinductor_") for part in file.parts)
    return is_default or any(file.is_relative_to(Path(folder).resolve()) for folder in named)


@functools.cache
def _pip_targets(*folders: str) -> list[Path]:
    """Those of the folders that `pip install --target` has filled."""
    return [Path(folder).resolve() for folder in folders if any(Path(folder).glob("*.dist-info"))]


def modules_from_elsewhere(project: Project, packages: Collection[str]) -> list[str]:
    """Imported from neither the project nor an installation, as through PYTHONPATH."""
    installed = functools.cache(lambda folder: _is_installed(project, folder))
    found = {
        package
        for module, file in _imported_files()
        if (package := module.partition(".")[0]) not in packages
        and not package.startswith("_")  # as torch names a module that it generates
        and not (file.is_relative_to(project.root) or installed(file.parent))
    }
    return sorted(found - sys.stdlib_module_names)


def require_declared_imports(
    project: Project,
    declared: Declaration,
    covered: Collection[str],
    packages: Collection[str] = (),
) -> None:
    """`packages` are in the receipt's runtime by their content, wherever they lie."""
    undeclared = set()
    for module, file in _imported_files():
        if module.partition(".")[0] in packages and _source_name(module, file) not in covered:
            continue
        if belongs_to(project, file):
            if project.relative(file) not in covered:
                undeclared.add(project.relative(file))
        elif (dep := _source_name(module, file)) in covered:
            raise HarnessError(
                f"{dep} is a dep, but {module} was imported from {file}; start the stage with "
                "`python -m` in the project, so that the recorded code is the code that runs"
            )
    if undeclared:
        raise HarnessError(
            f"it imported code that its deps do not cover. {declared.deps_to_add(undeclared)}"
        )


def require_loaded_as_on_disk(project: Project, sources: Collection[str]) -> None:
    """Imports come before the first digest, and Python trusts bytecode by size and mtime alone."""
    started = _process_start_ns()
    for _, file in _imported_files():
        if not belongs_to(project, file) or (name := project.relative(file)) not in sources:
            continue
        if file.stat().st_ctime_ns > started:
            raise HarnessError(f"{name} changed after this process began; run the stage again")
        _require_fresh_bytecode(project, name)


def _require_fresh_bytecode(project: Project, name: str) -> None:
    if name.endswith(".py") and _drop_misleading_bytecode(project.root / name):
        raise HarnessError(f"Python ran outdated bytecode for {name}; run the stage again")


@functools.cache
def _process_start_ns() -> int:
    """Never earlier than the truth, so that a file from before the start is never refused."""

    def start_ticks(task: str) -> int:
        return int(Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2].split()[19])

    age = time.thread_time_ns()
    # Sandboxes disagree on the clock of these ticks, so a new thread tells the present in them.
    with contextlib.suppress(OSError), ThreadPoolExecutor(1) as pool:
        ticks = pool.submit(start_ticks, "thread-self").result() - start_ticks("self")
        age = max(age, (ticks - 1) * 10**9 // os.sysconf("SC_CLK_TCK"))
    return time.time_ns() - age


def _drop_misleading_bytecode(source: Path) -> bool:
    cached, stat = Path(cache_from_source(str(source))), source.stat()
    if not cached.is_file() or cached.stat().st_mtime_ns > stat.st_ctime_ns:
        return False
    content = cached.read_bytes()
    if content[4:16] != struct.pack("<3I", 0, int(stat.st_mtime) % 2**32, stat.st_size % 2**32):
        return False
    if marshal.loads(content[16:]) == compile(
        source.read_bytes(), source, "exec", dont_inherit=True
    ):
        return False
    cached.unlink(missing_ok=True)
    return True


def _imported_files() -> Iterator[tuple[str, Path]]:
    # Thousands of modules lie in a few hundred folders.
    resolve = functools.cache(lambda folder: Path(folder).resolve())
    for name, module in list(sys.modules.items()):
        # Lazy modules answer any attribute, and torch.ops claims a file that does not exist.
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        if name in ("__main__", "__mp_main__"):
            name = getattr(names.get("__spec__"), "name", name)
        if isinstance(file, str) and os.path.isfile(file):  # noqa: PTH113 - strings are faster
            folder, last = os.path.split(file)
            yield name, resolve(folder) / last


def _source_name(module: str, file: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")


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
        _require_fresh_bytecode(project, name)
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
                _require_fresh_bytecode(project, name)
            elif not is_within(name, declared.outs):
                ran[name] = changed_ns
            continue
        # A package of the runtime is on record wherever it lies, as when it is installed editable.
        watched = any(folder in inputs.runtime["packages"] for folder in path.parts[:-1])
        if changed_ns < log.started_ns and not (watched or _is_installed(project, path)):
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
