"""`harness id`, `keep` and `get`: naming a run's files, and having them again."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli.output import JsonFlag, finish, finish_review
from harness.cli.render.text import aligned, count, shown


def identify(
    path: Annotated[Path, typer.Argument(help="A file, a model folder or an adapter folder.")],
    weights_only: Annotated[
        bool, typer.Option("--weights", help="Skip the SHA-256 of a safetensors file as a whole.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """The digests of a file, a model or an adapter."""
    from harness.identity.adapter import is_adapter
    from harness.identity.artifacts import has_weights, identify, identify_tensors

    # A second pass over a model's shards would double the time, and name nothing in a receipt.
    is_model = path.is_dir() and has_weights(path) and not is_adapter(path)
    digests = identify_tensors(path) if weights_only or is_model else identify(path)
    finish(aligned(list(digests.items())), (), exit_code=0, as_json=as_json, **digests)


def keep(as_json: JsonFlag = False) -> None:
    """Copy the current chain of receipts into receipts/kept/, to be committed."""
    from harness.cli.render.findings import rows_of
    from harness.project.dvc_yaml import Project
    from harness.review.restore.keep import keep

    kept, report = keep(Project.find())
    rows = rows_of([*report.remarks, *report.findings])
    rows += [("kept", receipt.stage, shown(receipt.id)) for receipt in kept]
    runs = [{"stage": receipt.stage, "id": receipt.id} for receipt in kept]
    closing = "commit receipts/kept/ to make it last" if kept else "nothing was kept"
    finish_review([*aligned(rows), closing], report, as_json, kept=runs)


def get(
    digest: Annotated[str, typer.Argument(help="Of a file, weights or an adapter; or a prefix.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="Where to write it.")],
    remote: Annotated[
        str | None, typer.Option("-r", "--remote", help="A DVC remote other than the default.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Bring an artifact back from DVC's cache or remote, checked."""
    from harness.project.dvc_yaml import Project
    from harness.review.restore.get import get

    whole, written = get(Project.find(), digest, output, remote)
    finish(
        [f"wrote {shown(whole)} to {output}: {count(len(written), 'file')}, checked"],
        as_json=as_json,
        digest=whole,
        files={str(output / within): sha256 for within, (_, sha256) in written.items()},
    )
