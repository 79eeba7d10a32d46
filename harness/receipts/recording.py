"""The one way to record: check the upstream, digest the inputs, run, and write the receipt."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import filelock
from attrs import define, evolve, field

from harness.config import Runtime, structure, unstructure
from harness.errors import GateFailed, HarnessError, UsageError
from harness.identity.artifacts import identify_cached
from harness.identity.cache import stamp_files
from harness.identity.canonical import jsonable
from harness.identity.packages import KERNEL_PACKAGES, MODEL_PACKAGES
from harness.identity.runtime import measure_runtime, require_device
from harness.receipts.checks import differences
from harness.receipts.codec import read_receipt, write_receipt
from harness.receipts.command import describe_command
from harness.receipts.imports import belongs_to, require_declared_imports
from harness.receipts.params import flatten, nest, select_params
from harness.receipts.project import Declaration, Project, is_code, is_within
from harness.receipts.receipt import Inputs, Receipt
from harness.receipts.upstream import require_upstream

ConfigT = TypeVar("ConfigT")


@define
class Run(Generic[ConfigT]):
    """What the work of a stage sees."""

    config: ConfigT
    upstream: dict[str, Receipt]
    inputs: Inputs
    """As digested before the work began."""
    runtime: Callable[[], dict[str, Any]]
    """Measures the runtime as it is now, with the numeric settings that the work has made."""
    _project: Project
    _declared: Declaration
    results: dict[str, Any] = field(factory=dict)

    def input(self, path: str | Path) -> Path:
        """A path to read, relative to the working directory. The deps must cover it."""
        name = self._project.relative(path)
        if not is_within(name, self._declared.deps):
            raise UsageError(f"{name} is read, but is not among the stage's deps in dvc.yaml")
        return Path(path).absolute()

    def output(self, path: str | Path) -> Path:
        """A path to write, with its folder made. The outs must cover it."""
        name = self._project.relative(path)
        if not is_within(name, self._declared.file_outs):
            raise UsageError(f"{name} is written, but is not among the stage's outs in dvc.yaml")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).absolute()

    def report(self, **results: Any) -> None:
        """Put JSON values into the receipt's results."""
        self.results |= jsonable(results)


@contextmanager
def stage(
    config_type: type[ConfigT] | None = None,
    *,
    packages: Iterable[str] = MODEL_PACKAGES + KERNEL_PACKAGES,
) -> Iterator[Run[ConfigT]]:
    """Record the DVC stage that is running. An error of ours ends it with one message.

    `config_type` is an attrs class for the stage's params; without one they are a dict.
    `packages` are the import names of the installed packages that decide its numbers.
    """
    name = os.environ.get("DVC_STAGE", "")
    with exiting_on_error(name or "harness"):
        project = Project.find()
        declared = find_declaration(project, name)
        with record(project, declared, config_type, sys.orig_argv, packages) as run:
            yield run


@contextmanager
def exiting_on_error(who: str) -> Iterator[None]:
    try:
        yield
    except HarnessError as error:
        print(f"{who}: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None


def find_declaration(project: Project, dvc_stage: str) -> Declaration:
    if not dvc_stage:
        raise UsageError("DVC_STAGE is not set: start this stage with `dvc repro`")
    name = dvc_stage.rpartition("dvc.yaml:")[2]
    if name not in project.stages:
        raise UsageError(f"{project.root / 'dvc.yaml'} has no stage {name!r}")
    declared = project.stages[name]
    if declared.receipt not in declared.persisted:
        raise UsageError(
            f"in dvc.yaml, add to the outs of {name}:\n      - {declared.receipt}:\n"
            "          cache: false\n          persist: true"
        )
    return declared


@contextmanager
def record(
    project: Project,
    declared: Declaration,
    config_type: type[ConfigT] | None,
    command: Sequence[str],
    packages: Iterable[str],
) -> Iterator[Run[ConfigT]]:
    """Nothing of the last run is touched until the config and the upstream have been accepted."""
    leads = os.environ.get("RANK", "0") == "0"
    with _locked(project, declared.name, leads):
        run = _prepare(project, declared, config_type, command, packages)
        stamps = _stamp_inputs(project, declared)
        run.inputs = _digest_inputs(project, declared, run.inputs)
        if leads:
            _clear_outputs(project, declared)
        failure = None
        try:
            yield run
        except GateFailed as error:
            failure = error
            run.results.setdefault("failures", [str(error)])
        inputs = evolve(run.inputs, runtime=run.runtime())
        _require_unchanged(project, declared, run.inputs, inputs, stamps)
        require_declared_imports(project, declared.name, inputs.sources)
        if leads:
            outputs = _digest_outputs(project, declared, complete=failure is None)
            receipt = Receipt(
                declared.name, "fail" if failure else "pass", inputs, outputs, run.results
            )
            write_receipt(project.receipt_path(declared.name), receipt)
        if failure:
            raise failure


@contextmanager
def _locked(project: Project, stage: str, leads: bool) -> Iterator[None]:
    """The stage's own process holds the lock: it outlives a DVC that was killed."""
    lock = filelock.FileLock(project.scratch() / f"{stage}.lock")
    if leads:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            print(f"{stage}: waiting for another run of this stage to end", file=sys.stderr)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _prepare(
    project: Project,
    declared: Declaration,
    config_type: type[ConfigT] | None,
    command: Sequence[str],
    packages: Iterable[str],
) -> Run[ConfigT]:
    params = select_params(project.root, declared.params)
    if missing := [name for name in declared.params if name not in params]:
        raise UsageError(f"bad params: {', '.join(missing)}: declared in dvc.yaml, but missing")
    config = structure(nest(params), config_type) if config_type else cast(ConfigT, nest(params))
    section = getattr(config, "runtime", None)
    settings = section if isinstance(section, Runtime) else None
    if settings:
        require_device(settings.device)
    upstream = require_upstream(project, declared.upstream)
    for dep in declared.file_deps:
        if dep.startswith(("/", "../")):
            raise UsageError(f"the dep {dep} is outside the project: link to it from inside")
        if not os.path.lexists(project.root / dep):
            raise UsageError(f"the dep {dep} does not exist")
    is_source = belongs_to(project, Path(__file__).resolve())
    watched = (*packages, *(() if is_source else ("harness",)))
    inputs = Inputs(
        command=describe_command(command, project),
        params=jsonable(params),
        config=jsonable(unstructure(config)),
        runtime=measure_runtime(settings, watched),
        upstream={name: receipt.id for name, receipt in upstream.items()},
    )
    return Run(
        config, upstream, inputs, lambda: measure_runtime(settings, watched), project, declared
    )


def _digest_inputs(project: Project, declared: Declaration, inputs: Inputs) -> Inputs:
    names = project.files_under(declared.file_deps)
    digests = {name: identify_cached(project.root / name) for name in names}
    return evolve(
        inputs,
        sources={name: digests[name]["sha256"] for name in names if is_code(name)},
        artifacts={name: digests[name] for name in names if not is_code(name)},
    )


def _stamp_inputs(project: Project, declared: Declaration) -> dict[str, str]:
    """Stamps see an edit that was undone again, which the work may have read."""
    names = project.files_under(declared.file_deps)
    return {name: stamp_files([str(project.root / name)])[0] for name in names}


def _require_unchanged(
    project: Project, declared: Declaration, before: Inputs, now: Inputs, stamps: dict[str, str]
) -> None:
    digested = _digest_inputs(project, declared, now)
    upstream = {name: read_receipt(project.receipt_path(name)).id for name in before.upstream}
    pairs: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (stamps, _stamp_inputs(project, declared)),
        (before.sources | before.artifacts, digested.sources | digested.artifacts),
        (flatten(before.params), flatten(select_params(project.root, declared.params))),
        (before.runtime["packages"], now.runtime["packages"]),
        (before.upstream, upstream),
    ]
    changed = {found.name for pair in pairs for found in differences("", declared.name, *pair)}
    if changed:
        raise HarnessError(
            f"{', '.join(sorted(changed))} changed while the stage ran, so it has no receipt; "
            "run it again"
        )


def _clear_outputs(project: Project, declared: Declaration) -> None:
    project.receipt_path(declared.name).unlink(missing_ok=True)
    # DVC has removed these already, but a run that it lost track of may have written them since.
    for name in declared.file_outs:
        path = project.root / name
        if name in declared.persisted:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _digest_outputs(
    project: Project, declared: Declaration, *, complete: bool
) -> dict[str, dict[str, str]]:
    unwritten = [name for name in declared.file_outs if not (project.root / name).exists()]
    if complete and unwritten:
        raise HarnessError(f"it did not write {', '.join(unwritten)}, which its outs declare")
    names = project.files_under(declared.file_outs)
    return {name: identify_cached(project.root / name) for name in names}
