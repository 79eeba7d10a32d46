"""The receipt of a command that runs an adapter outside the pipeline."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.errors import GateFailed
from harness.evaluation.loading import is_scored_in_nf4, refusing_wide_bases
from harness.evaluation.scorers.interface import Job
from harness.identity.adapter import read_note
from harness.identity.files import digest_file, write_atomically
from harness.identity.packages import ALL_PACKAGES
from harness.identity.shards import find_shards, is_glob
from harness.models.determinism import set_determinism
from harness.models.distributed import Team, joined
from harness.models.out_of_memory import if_memory_runs_out
from harness.project.dvc_yaml import Declaration, Project, is_outside
from harness.receipts.results import Maker
from harness.receipts.store import find_maker
from harness.recording.stage import Run, record
from harness.tasks import TASKS


@contextmanager
def recorded(
    project: Project,
    name: str,
    config: Any,
    outside: Mapping[str, Path],
    deps: Iterable[Path],
    outs: Sequence[str],
) -> Iterator[tuple[Run[Any], Team]]:
    """`config` has `runtime` and `evaluate`. `verify` reads the `deps` in the project again."""
    paths = (file for dep in deps for file in (find_shards(dep) if is_glob(dep) else [dep]))
    names = [dep for dep in map(project.relative, paths) if not is_outside(dep)]
    # A file that is named like a role would take its place in the receipt.
    clashes = [role for role in outside if (project.root / role).is_file()]
    own = tuple(dep for dep in names if dep not in (".", *clashes))
    declared = Declaration(name, deps=own, outs=tuple(outs))
    command, packages = ["harness", *sys.argv[1:]], ALL_PACKAGES
    set_determinism(config.runtime, seed=0)
    with (
        joined(config.runtime.device) as team,
        _last_receipt_kept(project, declared, team.leads),
        record(project, declared, None, command, packages, config=config, outside=outside) as run,
    ):
        team.from_leader(lambda: None)  # rank 0 may have waited for the lock, past any time-out
        with refusing_wide_bases(), if_memory_runs_out(lambda: "Try a lower --batch."):
            yield run, team


def origin_of(project: Project, digest: str, adapter: Path) -> Maker | str:
    maker = find_maker(project, digest, adapter)
    return Maker(stage=maker.stage, receipt=maker.id) if maker else "unknown"


def gate_fused_delta(run: Run[Any]) -> None:
    """No pipeline has gated the kernel on this runtime, so its gates run here."""
    if (run.config.evaluate.delta, run.config.runtime.device) != ("fused", "cuda"):
        return
    from harness.gates.engine.gate import Bench
    from harness.gates.engine.jobs import plan
    from harness.gates.engine.results import summarise
    from harness.gates.engine.running import run_jobs

    bench = Bench(run.config.runtime)
    jobs = plan("parity", bench, ["delta"], ["fla"]) + plan("repeat", bench, ["delta"], ["fla"])
    found = summarise(run_jobs(jobs), ["fla"], "harness check --device cuda")
    run.report(delta_gates=found.as_json()["gates"])
    if found.failures:
        raise GateFailed("the fused delta did not pass its gates\n" + "\n".join(found.failures))


def gate_others_base(job: Job) -> None:
    """Before it dequantises, or generates under an adapter that was trained elsewhere."""
    note = read_note(job.adapter)
    if is_scored_in_nf4(job.base, note, job.settings.base_format):
        from harness.gates.ungated_base import gate_nf4

        gate_nf4(job.device)
    if TASKS[job.task].uses_output_layer and not note.format:
        from harness.gates.ungated_base import gate_decoding

        gate_decoding(job.base, generic=job.generic)


@contextmanager
def _last_receipt_kept(project: Project, declared: Declaration, leads: bool) -> Iterator[None]:
    """A refusal writes nothing, so the last receipt under this name is still true, and stays."""

    def outputs() -> list[str | None]:
        paths = [project.root / name for name in declared.outs]
        return [digest_file(path) if path.is_file() else None for path in paths]

    receipt = project.receipt_path(declared.name)
    last = receipt.read_bytes() if leads and receipt.is_file() else None
    its_outputs = last and outputs()
    try:
        yield
    finally:
        if last and not receipt.exists() and outputs() == its_outputs:
            write_atomically(receipt, last)
