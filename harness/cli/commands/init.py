"""`harness init`."""

import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from harness.cli.output import JsonFlag, finish
from harness.cli.render.text import Row, aligned, shown
from harness.errors import UsageError, require_train_extra
from harness.project.dvc_yaml import PIPELINE_FILE
from harness.receipts.findings import Finding
from harness.scaffold.create import Started, start_project
from harness.scaffold.export_stage import add_export_stage
from harness.scaffold.upgrade import upgrade_project

_KEPT = {
    "command": "you have changed how it is run",
    "script": "you have edited its script",
    "frozen": "it is frozen",
    "removed": "you have removed or replaced it; to get it back, delete its script in stages/",
    "blocked": "it is not added, for it lacks an input, or a stage of yours has its output",
    "reader": "it is yours, and finds the test and validation rows where they were; "
    "held_out now makes them",
}


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is missing.")] = Path(),
    gpu: Annotated[bool, typer.Option("--gpu", help="Params for one CUDA GPU.")] = False,
    git_predictions: Annotated[
        bool, typer.Option("--git-predictions", help="Keep predictions in git, not in DVC's cache.")
    ] = False,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Add what this harness needs to an older project.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the upgrade.")] = False,
    export: Annotated[
        bool, typer.Option("--export", help="Add the export stage, to a new project or an old one.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Start a project: the pipeline, its params and scripts, git and DVC. Overwrites nothing."""
    if upgrade and git_predictions:
        raise UsageError("--git-predictions is for a new project: an upgrade does not move them")
    if upgrade and export:
        raise UsageError("upgrade first, and then run `harness init --export`")
    if upgrade:
        _upgrade(folder, gpu=gpu, dry_run=dry_run, as_json=as_json)
    if dry_run:
        raise UsageError("--dry-run goes with --upgrade")
    if export and (folder / PIPELINE_FILE).exists():
        changed = add_export_stage(folder)
        lines = [f"added the export stage to {name}" for name in changed]
        finish(lines or ["it has the export stage already"], as_json=as_json, written=changed)
    started = start_project(folder, gpu=gpu, git_predictions=git_predictions)
    if export:
        add_export_stage(folder)
    steps = list(_next_steps(folder, started))
    rows = [("wrote", name) for name in started.written]
    rows += [("set up", tool) for tool in started.set_up]
    rows += [("skipped", f"{name}, which is there and the same") for name in started.same]
    rows += [("skipped", f"{name}, which is there and differs") for name in started.skipped]
    finish(
        aligned(rows + [("next", step) for step in steps]),
        [Finding("skipped", "", name, rules or None) for name, rules in started.skipped.items()],
        as_json=as_json,
        written=started.written,
        same=started.same,
        set_up=started.set_up,
        next=steps,
    )


def _upgrade(folder: Path, *, gpu: bool, dry_run: bool, as_json: bool) -> NoReturn:
    changes, kept = upgrade_project(folder, gpu=gpu, dry_run=dry_run)
    add, remove = ("would add", "would remove") if dry_run else ("added", "removed")
    rows: list[Row] = []
    for change in changes:
        value = "" if change.expected is None else f": {shown(change.expected)}"
        if change.kind == "dropped":
            rows.append((remove, change.stage, *change.name.split(" ", 1)))
        else:
            rows.append((add, change.stage, change.kind, change.name + value))
    for stage in kept:
        rows.append(("kept", stage.stage, _KEPT[stage.name]))
        for gap in stage.expected or ():
            verb = "remove" if gap.startswith("dropped ") else "add"
            rows.append(("", "", f"{verb} by hand, if you need it: {gap.removeprefix('dropped ')}"))
    finish(
        aligned(rows) + ["this harness needs nothing more of the project"] * (not rows),
        changes,
        exit_code=int(dry_run and bool(changes)),
        as_json=as_json,
        remarks=[stage.as_json() for stage in kept],
    )


def _next_steps(folder: Path, started: Started) -> Iterator[str]:
    if started.root != Path.cwd():
        yield f"cd {shlex.quote(str(folder))}"
    for name, rules in started.skipped.items():
        if rules:
            yield f"add to {name}: {'  and  '.join(rules)}"
        elif name.endswith((".yaml", ".py")):
            yield f"compare your {name} with the one that `harness init` writes in a new folder"
    try:
        require_train_extra()
    except UsageError as error:
        yield str(error)
    python, ours = shutil.which("python"), Path(sys.executable).parent
    if python is None or not Path(python).parent.samefile(ours):
        yield f"put {ours} first on PATH, for DVC runs each stage with the `python` there"
    yield "in params.yaml, name your model and data, or leave the built-in ones for a first run"
    yield "dvc repro"
