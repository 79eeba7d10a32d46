"""From a run's work to its receipt."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from harness.identity.artifacts import identify_cached
from harness.project.dvc_yaml import is_within
from harness.receipts.codec import MAX_RECEIPT_BYTES, encode, write_receipt
from harness.receipts.dvc_hashes import dvc_hashes
from harness.receipts.metrics_files import has_figures, read_figures
from harness.receipts.receipt import Inputs, Receipt
from harness.recording.child_imports import ImportLog
from harness.recording.notices import say_after, say_deps_to_add
from harness.recording.outputs import digest_outputs, find_outputs, require_writable
from harness.recording.run import Run
from harness.recording.snapshot import require_plain_names, too_many_files


def require_room(run: Run[Any], outs: Sequence[str]) -> None:
    """What would keep the receipt from being written is found before the work is done."""
    project, declared = run._project, run._declared
    for name in (declared.receipt, *outs):
        require_writable(project, name)
    present = project.output_files(declared)
    require_plain_names(present)
    draft = Receipt(declared.name, "pass", run.inputs, {}, {"leftovers": present})
    if len(encode(draft)) > MAX_RECEIPT_BYTES:
        raise too_many_files(len(run.inputs.sources) + len(run.inputs.artifacts) + len(present))


def record_child_imports(run: Run[Any], log: ImportLog) -> None:
    project, declared = run._project, run._declared
    imported = log.read(declared, run.inputs)
    run.inputs = imported.added_to(run.inputs)
    if imported.unrecorded:
        run.omitted["code"] = sorted(imported.unrecorded)
    if declared.address:
        code = [*run.inputs.sources, *imported.untracked]
        say_deps_to_add(project.stages[declared.name], code)


def report_metrics(run: Run[Any], names: Sequence[str]) -> None:
    """Put the figures of these files into the receipt, where they stand for the files' bytes."""
    reported = read_figures(run._project, names, run._declared.ignored_metrics)
    run.results["metrics"] = reported.figures
    run.omitted["metrics"] = [*run.omitted.get("metrics", ()), *reported.left_out]
    for name in names:
        run.annotated[name] = identify_cached(run._project.root / name) | {"metrics": "reported"}


def declared_metrics(run: Run[Any]) -> list[str]:
    """The `metrics` files of dvc.yaml that this run wrote. One with no figure is left out."""
    project, declared = run._project, run._declared
    written = find_outputs(project, declared, run._old).written if declared.metrics else []
    names = [name for name in written if is_within(name, declared.metrics)]
    readable = [name for name in names if has_figures(project, name)]
    if names:
        run.omitted["metrics"] = [name for name in names if name not in readable]
    return readable


def finish(run: Run[Any], inputs: Inputs, roles: Mapping[str, Path], *, passed: bool) -> None:
    project, declared = run._project, run._declared
    found, results = find_outputs(project, declared, run._old), dict(run.results)
    if passed:
        found.require_complete(project, declared)
        results |= {"leftovers": found.leftovers} if found.leftovers else {}
        if results.keys().isdisjoint(("scores", "metrics")) and (names := declared_metrics(run)):
            # No key is listed as left out, for these files are compared by their bytes as well.
            results["metrics"] = read_figures(project, names).figures
    undigested: dict[str, dict[str, str]] = {name: {} for name in found.written}
    receipt = Receipt(
        declared.name, "pass" if passed else "fail", inputs, undigested, results, {}, run.omitted
    )
    # Before the digests, for an output may be the log that these notes go to.
    say_after(project, declared, receipt)
    sys.stdout.flush()
    outputs = digest_outputs(project, found.written, complete=passed)
    for name, annotations in run.annotated.items():
        outputs[name] = annotations | outputs.get(name, {})
    hashes = dvc_hashes(project, declared, roles, outputs) if passed else {}
    receipt = evolve(receipt, outputs=outputs, dvc=hashes)
    write_receipt(project.receipt_path(declared.name), receipt)
    run.receipt = receipt
