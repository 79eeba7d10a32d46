"""Recording a program: the same mechanism as `harness.stage`, around a child process."""

import contextlib
import glob
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from attrs import evolve, frozen

from harness.errors import GateFailed, HarnessError, UsageError
from harness.identity.artifacts import identify_cached
from harness.programs.child import run_child
from harness.programs.environment import describe_environment, find_python
from harness.programs.reported import SUFFIXES, read_reported
from harness.receipts.locking import HELD_BY_PARENT, lock_path
from harness.receipts.project import Declaration, Project, is_code, is_outside, is_within
from harness.receipts.recording import Run, find_declaration, record
from harness.receipts.snapshot import stamp_each


@frozen
class Options:
    name: str | None = None
    sources: Sequence[str] = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    metrics: Sequence[str] = ()
    ignored: Sequence[str] = ()
    python: str | None = None


def wrap(project: Project, command: Sequence[str], options: Options) -> int:
    """The child's status, negative for a signal. Only 0 leaves a passing receipt."""
    declared = _declare(project, command, options)
    python = find_python(command, options.python)
    status = 0
    run: Run[None]
    with (
        contextlib.suppress(GateFailed),
        record(
            project,
            declared,
            None,
            command,
            (),
            child_runtime=lambda: describe_environment(*python),
        ) as run,
    ):
        before = stamp_each(project, _matching(project, options.metrics))
        status = _execute(command, run.lock, lock_path(project, declared.name))
        if status:
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise GateFailed(f"the command ended with {how}")
        _report_metrics(project, declared, options, before, run)
    return status


def _execute(command: Sequence[str], lock: int | None, held: Path) -> int:
    try:
        status, stopped_by = run_child(command, lock, {HELD_BY_PARENT: str(held)})
    except OSError as error:
        print(f"harness: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
    # A trainer that saves a checkpoint and exits 0 when it is told to stop has not finished.
    return status or -(stopped_by or 0)


def _declare(project: Project, command: Sequence[str], options: Options) -> Declaration:
    ignored = tuple(options.ignored)
    if stage := os.environ.get("DVC_STAGE"):
        if options.name or options.sources or options.inputs or options.outputs:
            raise UsageError(
                "under DVC, dvc.yaml declares the name, deps and outs: "
                "drop --name, --source, --input and --output"
            )
        declared = find_declaration(project, stage)
        if len(declared.command) > 1:
            raise UsageError(f"{stage} has several commands, and a receipt covers one: split it")
        scripts = _scripts(project, command, declared.outs)
        return evolve(declared, deps=(*declared.deps, *scripts), ignored=ignored)
    sources = [project.relative(path) for path in options.sources]
    outs = tuple(map(project.relative, options.outputs))
    sources += _scripts(project, command, outs)
    deps = dict.fromkeys([*sources, *map(project.relative, options.inputs)])
    name = "run" if options.name is None else options.name
    return Declaration(name, deps=tuple(deps), outs=outs, sources=tuple(sources), ignored=ignored)


def _scripts(project: Project, command: Sequence[str], outs: Sequence[str]) -> list[str]:
    """A script that the command names is a source, even if nobody says so."""
    # Unlike Path, os.path takes an argument that is too long to be a file name.
    files = [word for word in command if is_code(word) and os.path.isfile(word)]  # noqa: PTH113
    names = map(project.relative, files)
    return [name for name in names if not is_outside(name) and not is_within(name, outs)]


def _matching(project: Project, patterns: Sequence[str]) -> list[str]:
    found = (path for one in patterns for path in glob.glob(one, recursive=True))  # noqa: PTH207
    return sorted({project.relative(path) for path in found if Path(path).is_file()})


def _report_metrics(
    project: Project,
    declared: Declaration,
    options: Options,
    before: dict[str, str],
    run: Run[None],
) -> None:
    after = stamp_each(project, _matching(project, options.metrics))
    names = [name for name, stamp in after.items() if before.get(name) != stamp]
    if options.metrics and not names:
        raise HarnessError(f"the command wrote no file that matches {', '.join(options.metrics)}")
    if outside := [name for name in names if is_outside(name)]:
        raise UsageError(f"the metrics file {outside[0]} is outside the project")
    if not options.metrics:
        names = [
            name for name in project.files_under(declared.metrics) if _has_numbers(project, name)
        ]
    if names:
        run.report(metrics=read_reported(project, names))
    for name in names:
        run.annotated[name] = identify_cached(project.root / name) | {"metrics": "reported"}


def _has_numbers(project: Project, name: str) -> bool:
    """DVC takes any file for metrics, and one that we cannot read is an output like another."""
    try:
        return name.endswith(SUFFIXES) and bool(read_reported(project, [name]))
    except UsageError:
        return False
