"""Recording a program: the same mechanism as `harness.stage`, around a child process."""

import contextlib
import glob
import logging
import os
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from attrs import evolve, frozen

from harness.errors import GateFailed, HarnessError, UsageError
from harness.project.dvc_yaml import Declaration, Project, is_outside, is_within
from harness.project.params import PARAMS_FILE
from harness.receipts.metrics_files import require_readable
from harness.recording.child_imports import logging_imports, record_child_imports
from harness.recording.locking import HELD_BY_PARENT, lock_path
from harness.recording.outputs import is_redirected
from harness.recording.run import declared_metrics, report_metrics
from harness.recording.snapshot import stamp_each
from harness.recording.stage import Run, find_declaration, record
from harness.standalone.run.child import run_child
from harness.standalone.run.environment import describe_environment, find_python
from harness.standalone.run.scripts import files_in_command, find_scripts

logger = logging.getLogger(__name__)


@frozen
class Options:
    name: str | None = None
    sources: Sequence[str] = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    metrics: Sequence[str] = ()
    ignored: Sequence[str] = ()
    python: str | None = None
    ignored_metrics: Sequence[str] = ()


def wrap(project: Project, command: Sequence[str], options: Options) -> int:
    """The child's status, negative for a signal. Only 0 leaves a passing receipt."""
    declared = _declare(project, options)
    # A script in the project is a source even if nobody says so.
    scripts, hides_imports = find_scripts(project, command, declared.outs)
    declared = evolve(
        declared,
        deps=tuple(dict.fromkeys((*declared.deps, *scripts))),
        sources=(*declared.sources, *scripts),
        ignored=tuple(options.ignored),
        ignored_metrics=tuple(options.ignored_metrics),
        metrics_patterns=tuple(_metrics_pattern(project, one) for one in options.metrics),
    )
    measure = partial(describe_environment, *find_python(command, options.python))
    status = 0
    run: Run[None]
    with (
        contextlib.suppress(GateFailed),
        record(project, declared, None, command, (), child_runtime=measure) as run,
        logging_imports(project) as log,
    ):
        before = stamp_each(project, _matching(project, options.metrics))
        held = {HELD_BY_PARENT: str(lock_path(project, declared.name))}
        status = _execute(log.command(command), run.lock, held | log.variables)
        if status:
            # A real-time signal has no name.
            name = {one.value: one.name for one in signal.Signals}.get(-status, -status)
            how = f"signal {name}" if status < 0 else f"status {status}"
            raise GateFailed(f"the command ended with {how}")
        record_child_imports(run, log)
        if log.has_reports and not hides_imports:
            declaration = run.inputs.declaration | {"imports": "observed"}
            run.inputs = evolve(run.inputs, declaration=declaration)
        names = _new_files(project, options, before) if options.metrics else declared_metrics(run)
        if names:
            report_metrics(run, names)
        if files := _undeclared_files(project, declared, command, run):
            run.omitted["files"] = files
    return status


def _execute(command: Sequence[str], lock: int | None, variables: dict[str, str]) -> int:
    try:
        status, stopped_by = run_child(command, lock, variables)
    except OSError as error:
        logger.error(f"harness: cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
    # A trainer that saves a checkpoint and exits 0 when it is told to stop has not finished.
    return status or -(stopped_by or 0)


def _declare(project: Project, options: Options) -> Declaration:
    if stage := os.environ.get("DVC_STAGE"):
        if options.name or options.sources or options.inputs or options.outputs:
            raise UsageError(
                "under DVC, dvc.yaml declares the name, deps and outs: "
                "drop --name, --source, --input and --output"
            )
        declared = find_declaration(project, stage)
        if len(declared.command) > 1:
            raise UsageError(f"{stage} has several commands, and a receipt covers one: split it")
        return declared
    sources = tuple(map(project.relative, options.sources))
    outs = tuple(map(project.relative, options.outputs))
    claimed = [
        name for name in (*outs, *_matching(project, options.metrics)) if not is_outside(name)
    ]
    redirected = (n for n in project.files_under(claimed) if is_redirected(project.root / n, (1,)))
    return Declaration(
        "run" if options.name is None else options.name,
        deps=(*sources, *map(project.relative, options.inputs)),
        outs=outs,
        wdir=project.relative("."),
        sources=sources,
        stdout=next(redirected, ""),
    )


def _undeclared_files(
    project: Project, declared: Declaration, command: Sequence[str], run: Run[None]
) -> list[str]:
    """A folder counts as declared if anything in it is."""
    params = [key.rpartition(":")[0] or PARAMS_FILE for key in declared.params]
    known = [*declared.deps, *declared.outs, *run.inputs.sources, *run.annotated, *params]
    return [
        name
        for name in files_in_command(project, command)
        if not (is_within(name, known) or any(is_within(one, [name]) for one in known))
    ]


def _metrics_pattern(project: Project, pattern: str) -> str:
    if is_outside(name := project.relative(pattern)):
        raise UsageError(f"the metrics file {pattern} is outside the project")
    if not glob.has_magic(Path(pattern).suffix or Path(pattern).name):
        require_readable(pattern)
    return name


def _matching(project: Project, patterns: Sequence[str]) -> list[str]:
    found = (path for one in patterns for path in glob.glob(one, recursive=True))  # noqa: PTH207
    return sorted({project.relative(path) for path in found if Path(path).is_file()})


def _new_files(project: Project, options: Options, before: dict[str, str]) -> list[str]:
    after = stamp_each(project, _matching(project, options.metrics))
    names = [name for name, stamp in after.items() if before.get(name) != stamp]
    if not names:
        raise HarnessError(f"the command wrote no file that matches {', '.join(options.metrics)}")
    for pattern in options.metrics:
        if {*_matching(project, [pattern])}.isdisjoint(names):
            logger.warning(f"harness: note: the command wrote no file that matches {pattern}")
    return names
