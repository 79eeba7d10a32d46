"""Starting recorded runs again in a scratch checkout: by DVC, or by `harness run`."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from attrs import evolve

from harness.project.dvc_yaml import Declaration, Project, is_within, receipt_name
from harness.project.paths import origin_of
from harness.receipts.checks import declaration_of
from harness.receipts.metrics_files import without_timestamp
from harness.receipts.receipt import Receipt
from harness.receipts.redaction import OUTSIDE, REDACTED, altered_arguments
from harness.review.diff.sides import Side
from harness.review.restore.checkout import Steps, inside_checkout
from harness.review.storage.git import plain_environment


class _Command(NamedTuple):
    folder: Path
    words: list[str]
    stdout: Path | None = None


def steps_outside_dvc(scratch: Project, receipts: Mapping[str, Receipt]) -> list[Declaration]:
    """Each run of `harness run`, as if it were a stage: it has no address."""
    steps = []
    for receipt in receipts.values():
        if receipt.from_harness_run and not receipt.from_dvc:
            declared = declaration_of(scratch, receipt)
            deps = (*declared.deps, *map(receipt_name, receipt.inputs.upstream))
            steps.append(evolve(declared, deps=deps, outs=(*declared.outs, declared.receipt)))
    return steps


def not_on_record(receipt: Receipt) -> list[str]:
    """What a run outside DVC was given, and its receipt cannot give again."""
    command, artifacts = receipt.inputs.command, receipt.inputs.artifacts
    hidden = [one for mark in (REDACTED, OUTSIDE) for one in altered_arguments(command, mark)]
    return hidden + [role for role, digests in artifacts.items() if "outside" in digests]


def run_again(scratch: Project, old: Side, steps: Steps, held: Steps) -> int:
    """The status of the first command that fails."""
    # What was checked out must not pass for what the replay wrote.
    for step in steps:
        scratch.receipt_path(step.name).unlink(missing_ok=True)
        for name in old.receipts[step.name].outputs if step.name in old.receipts else ():
            inside_checkout(scratch, name).unlink(missing_ok=True)
    environment = _environment(scratch, old.fetcher.scratch)
    for folder, command, output in _commands(scratch, old, steps, held):
        for made in (folder, output.parent) if output else (folder,):
            made.mkdir(parents=True, exist_ok=True)
        with output.open("wb") if output else nullcontext(2) as stdout:
            done = subprocess.run(command, cwd=folder, env=environment, stdout=stdout)
        if done.returncode:
            return done.returncode
    return 0


def _commands(scratch: Project, old: Side, steps: Steps, held: Steps) -> Iterator[_Command]:
    dvc = [sys.executable, "-m", "dvc"]
    if frozen := [step.address for step in steps if step.frozen]:
        yield _Command(scratch.root, [*dvc, "unfreeze", *frozen])
    if thawed := [step.address for step in held if step.address and not step.frozen]:
        yield _Command(scratch.root, [*dvc, "freeze", *thawed])
    for by_dvc, group in groupby(steps, lambda step: bool(step.address)):
        if by_dvc:
            addresses = (step.address for step in group)
            yield _Command(scratch.root, [*dvc, "repro", "-f", "-s", "--no-commit", *addresses])
        else:
            yield from (_harness_run(scratch, step, old.receipts[step.name]) for step in group)


def _harness_run(scratch: Project, step: Declaration, receipt: Receipt) -> _Command:
    folder, inputs = inside_checkout(scratch, step.wdir), receipt.inputs
    reported = [name for name, digests in receipt.outputs.items() if "metrics" in digests]
    sources = [dep for dep in step.deps if _holds_only_sources(receipt, dep)]
    paths = {
        "source": sources,
        "input": [dep for dep in step.deps if dep not in sources],
        "output": step.file_outs,
        # An older receipt has only the files that the patterns matched.
        "metrics": inputs.declaration.get("metrics") or list(map(without_timestamp, reported)),
    }
    flags = [f"--name={step.name}", *(f"--ignore={pattern}" for pattern in step.ignored)]
    flags += [f"--ignore-metric={key}" for key in inputs.declaration.get("ignored_metrics", ())]
    for flag, names in paths.items():
        flags += [f"--{flag}={os.path.relpath(scratch.root / name, folder)}" for name in names]
    words = [sys.executable, "-P", "-m", "harness", "run", *flags, "--", *inputs.command]
    stdout = inputs.declaration.get("stdout")
    return _Command(folder, words, inside_checkout(scratch, stdout) if stdout else None)


def _holds_only_sources(receipt: Receipt, dep: str) -> bool:
    kinds = (receipt.inputs.sources, receipt.inputs.artifacts)
    has_sources, has_artifacts = (any(is_within(name, [dep]) for name in kind) for kind in kinds)
    return has_sources and not has_artifacts


def _environment(scratch: Project, state: Path) -> dict[str, str]:
    ours, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    activated = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    environment = {k: v for k, v in plain_environment().items() if not k.startswith("DVC_")} | {
        "PATH": os.pathsep.join((path, ours) if activated else (ours, path)),
        "DVC_SITE_CACHE_DIR": str(state / "dvc"),
        "DVC_NO_ANALYTICS": "1",
        "HARNESS_GATE_CACHE": "off",
    }
    if search := environment.get("PYTHONPATH"):
        folders = (_in_checkout(scratch, folder) for folder in search.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(folders)
    environment.pop("HARNESS_CHECKPOINTS", None)  # a replay neither resumes nor removes those
    return environment


def _in_checkout(scratch: Project, folder: str) -> str:
    """For a folder of the working tree, the revision's own."""
    live, path = origin_of(scratch.root), Path(folder)
    if live and path.is_absolute() and path.resolve().is_relative_to(live):
        own = scratch.root / path.resolve().relative_to(live)
        return str(own) if own.exists() else folder
    return folder
