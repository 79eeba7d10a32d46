"""Recording a program: the same mechanism as `harness.stage`, around a child process."""

import contextlib
import glob
import logging
import os
import signal
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FrameType

from attrs import evolve, frozen

from harness.errors import GateFailed, HarnessError, UsageError
from harness.project.dvc_yaml import Declaration, Project, is_outside, is_within
from harness.project.params import PARAMS_FILE
from harness.receipts.metrics_files import require_readable
from harness.recording.imports import logging_imports, record_child_imports
from harness.recording.locking import HELD_BY_PARENT, lock_path
from harness.recording.run import declared_metrics, is_redirected, report_metrics
from harness.recording.snapshot import stamp_each
from harness.recording.stage import Run, find_declaration, record
from harness.standalone.run.environment import describe_environment, find_python
from harness.standalone.run.scripts import files_in_command, find_scripts

logger = logging.getLogger(__name__)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_STOPPING = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2)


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
        status = _run_child(log.command(command), run.lock, held | log.variables)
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
        if files := _undeclared_files(run, command):
            run.omitted["files"] = files
    return status


def _run_child(command: Sequence[str], lock: int | None, variables: dict[str, str]) -> int:
    """As if we were not in between. Gives its status, negative for a signal."""
    child: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def forward(number: int, _: FrameType | None) -> None:
        received.append(number)
        # The terminal has sent it to the child too, and a second Ctrl-C often means "do not save".
        if child and not (number in _FROM_THE_KEYBOARD and _in_foreground()):
            child.send_signal(number)

    # One that is ignored, as under nohup, stays so for the child.
    handled = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in handled}
    try:
        if lock is not None:
            os.set_inheritable(lock, True)
        started = subprocess.Popen(command, close_fds=False, env=os.environ | variables)
        early, child = list(received), started
        for number in early:
            child.send_signal(number)
        status = child.wait()
    except OSError as error:
        logger.error(f"harness: cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    # A trainer that saves a checkpoint and exits 0 when it is told to stop has not finished.
    return status or -next((number for number in received if number in _STOPPING), 0)


def _in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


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


def _undeclared_files(run: Run[None], command: Sequence[str]) -> list[str]:
    """A folder counts as declared if anything in it is."""
    project, declared = run._project, run._declared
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
