"""`harness id`, `keep`, `get` and `replay`: naming a run's files, and having them again."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from harness.cli.output import JsonFlag, finish, finish_review
from harness.cli.render.text import aligned, count, shown, some, without_repeats
from harness.errors import printable
from harness.receipts.findings import Finding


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


def replay(
    stage: Annotated[
        str | None, typer.Argument(metavar="[STAGE]", help="Without one: every stage.")
    ] = None,
    revision: Annotated[str, typer.Option("--rev", help="A git revision or experiment.")] = "HEAD",
    as_json: JsonFlag = False,
) -> None:
    """Does it give the same bits again? This executes that revision's code."""
    from harness.cli.render.diff import change_rows
    from harness.project.dvc_yaml import Project
    from harness.review.restore.replay import replay

    report = replay(Project.find(), stage, revision, _announce)
    rows = change_rows([*report.findings, *report.harmless], report.remarks)
    lines = aligned(without_repeats(rows))
    if report.same:
        lines.append(f"same bits: {some(report.same, 20)}")
    if report.parted:
        steps = [f for f in report.findings if f.kind == "step" and f.stage == report.parted]
        at = f", at step {steps[0].details['step']}" if steps else ""
        lines.append(f"the bits first part in {report.parted}{at}")
    report.remarks = [*report.harmless, *report.remarks]
    outcome = {"commit": report.commit, "same": report.same, "parted": report.parted}
    finish_review(lines, report, as_json, **outcome)


def _announce(commit: str, stages: list[str], runtime: list[Finding]) -> None:
    from harness.cli.render.findings import rows_of

    lines = [row[-1] for row in rows_of(runtime)]
    lines += [f"this executes the code of {commit[:8]}, in a scratch checkout: {some(stages, 20)}"]
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
