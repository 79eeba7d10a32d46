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
from harness.programs.child import run_child
from harness.programs.environment import describe_environment, find_python
from harness.programs.sources import Imported, logging_imports, named_scripts
from harness.receipts.locking import HELD_BY_PARENT, lock_path
from harness.receipts.project import Declaration, Project, is_outside, is_within
from harness.receipts.recording import (
    Run,
    declared_metrics,
    find_declaration,
    record,
    report_metrics,
)
from harness.receipts.reported import require_readable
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
    ignored_metrics: Sequence[str] = ()


def wrap(project: Project, command: Sequence[str], options: Options) -> int:
    """The child's status, negative for a signal. Only 0 leaves a passing receipt."""
    declared = evolve(
        _declare(project, command, options),
        ignored=tuple(options.ignored),
        ignored_metrics=tuple(options.ignored_metrics),
    )
    python = find_python(command, options.python)
    patterns = [_metrics_pattern(project, pattern) for pattern in options.metrics]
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
            also_writes=patterns,
        ) as run,
        logging_imports(project) as log,
    ):
        before = stamp_each(project, _matching(project, options.metrics))
        held = {HELD_BY_PARENT: str(lock_path(project, declared.name))}
        status = _execute(log.command(command), run.lock, held | log.variables)
        if status:
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            raise GateFailed(f"the command ended with {how}")
        imported = log.read(declared, {*run.inputs.sources, *run.inputs.artifacts})
        _record_code(run, imported)
        if declared.address:
            _advise_deps(project.stages[declared.name], [*run.inputs.sources, *imported.untracked])
        names = _new_files(project, options, before) if patterns else declared_metrics(run)
        if names:
            report_metrics(run, names)
    return status


def _execute(command: Sequence[str], lock: int | None, variables: dict[str, str]) -> int:
    try:
        status, stopped_by = run_child(command, lock, variables)
    except OSError as error:
        print(f"harness: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
    # A trainer that saves a checkpoint and exits 0 when it is told to stop has not finished.
    return status or -(stopped_by or 0)


def _declare(project: Project, command: Sequence[str], options: Options) -> Declaration:
    if stage := os.environ.get("DVC_STAGE"):
        if options.name or options.sources or options.inputs or options.outputs:
            raise UsageError(
                "under DVC, dvc.yaml declares the name, deps and outs: "
                "drop --name, --source, --input and --output"
            )
        declared = find_declaration(project, stage)
        if len(declared.command) > 1:
            raise UsageError(f"{stage} has several commands, and a receipt covers one: split it")
        scripts = named_scripts(project, command, declared.outs)
        return evolve(declared, deps=(*declared.deps, *scripts), sources=tuple(scripts))
    sources = [project.relative(path) for path in options.sources]
    outs = tuple(map(project.relative, options.outputs))
    sources += named_scripts(project, command, outs)
    deps = dict.fromkeys([*sources, *map(project.relative, options.inputs)])
    return Declaration(
        "run" if options.name is None else options.name,
        deps=tuple(deps),
        outs=outs,
        wdir=project.relative("."),
        sources=tuple(sources),
    )


def _record_code(run: Run[None], imported: Imported) -> None:
    untracked = {name: {"sha256": sha256} for name, sha256 in imported.untracked.items()}
    sources, artifacts = run.inputs.sources | imported.sources, run.inputs.artifacts | untracked
    declaration = run.inputs.declaration | ({"imports": "observed"} if imported.observed else {})
    run.inputs = evolve(run.inputs, sources=sources, artifacts=artifacts, declaration=declaration)
    if imported.unrecorded:
        run.omitted["code"] = sorted(imported.unrecorded)


def _advise_deps(declared: Declaration, code: Sequence[str]) -> None:
    if lacking := [name for name in code if not is_within(name, declared.deps)]:
        lines = "".join(f"\n      - {name}" for name in sorted(lacking))
        advice = "DVC will not run it again when this code changes. In dvc.yaml, add to its deps:"
        print(f"{declared.name}: note: {advice}{lines}", file=sys.stderr)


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
            print(
                f"harness: note: the command wrote no file that matches {pattern}", file=sys.stderr
            )
    return names
