"""`harness init`."""

import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli.output import JsonFlag, finish
from harness.cli.render.text import aligned
from harness.errors import UsageError, require_train_extra
from harness.receipts.findings import Finding

if TYPE_CHECKING:
    from harness.scaffold.create import Started


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is missing.")] = Path(),
    gpu: Annotated[bool, typer.Option("--gpu", help="Params for one CUDA GPU.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Start a project: the pipeline, its params and scripts, git and DVC. Overwrites nothing."""
    from harness.scaffold.create import start_project

    started = start_project(folder, gpu=gpu)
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


def _next_steps(folder: Path, started: "Started") -> Iterator[str]:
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
