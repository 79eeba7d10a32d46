"""A score with a receipt, outside any pipeline, for an adapter that was trained anywhere."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from attrs import evolve, field, frozen

from harness.adapters.folder import require_adapter_files
from harness.config import Runtime
from harness.errors import GateFailed
from harness.evaluation.config import Evaluate
from harness.evaluation.loading import refusing_wide_bases
from harness.evaluation.report import write_metrics, write_predictions
from harness.evaluation.scorers.interface import Job
from harness.evaluation.scoring import score_adapter
from harness.evaluation.source import find_base, find_tokenizer
from harness.identity.adapter import read_note
from harness.identity.base import require_base_files
from harness.identity.files import write_atomically
from harness.identity.packages import KERNEL_PACKAGES, MODEL_PACKAGES
from harness.identity.runtime import require_device
from harness.models.determinism import set_determinism
from harness.models.distributed import joined
from harness.project.dvc_yaml import Declaration, Project, is_outside
from harness.receipts.results import Maker
from harness.receipts.store import find_maker
from harness.recording.stage import Run, record
from harness.tasks.classify import read_labelled


@frozen
class Config:
    runtime: Runtime
    evaluate: Evaluate
    text: str = "text"
    labels: tuple[str, ...] = ()
    classes: tuple[str, ...] = field(default=())
    base_name: str | None = None
    round_base: bool = False

    @classes.validator
    def _distinct(self, _: object, names: Sequence[str]) -> None:
        if len(set(names)) < len(names) or not all(names):
            raise ValueError("classes must be distinct names, none of them empty")


@frozen
class Paths:
    base: str | Path
    adapter: Path
    data: Path
    tokenizer: Path | None = None
    revision: str | None = None


def evaluate_adapter(name: str, paths: Paths, config: Config) -> Run[Config]:
    """Writes receipts/NAME.json and artifacts/NAME/."""
    require_device(config.runtime.device)
    require_adapter_files(paths.adapter)
    base = find_base(paths.base, paths.revision, paths.adapter)
    require_base_files(base.folder)
    tokenizer = find_tokenizer(base.folder, paths.adapter, paths.tokenizer)
    outside = base.as_input | {"adapter": paths.adapter, "data": paths.data}
    outside |= {"tokenizer": tokenizer} if paths.tokenizer else {}
    labels = config.labels or tuple(read_note(paths.adapter).labels) or ("label",)
    project = Project.find()
    predictions, metrics = (f"artifacts/{name}/{f}" for f in ("predictions.jsonl", "metrics.json"))
    # What lies in the project is a dep as well, so that `verify` reads it again.
    names = map(project.relative, (paths.adapter, paths.data))
    deps = tuple(dep for dep in names if not is_outside(dep) and dep not in (".", "data"))
    declared = Declaration(name, deps=deps, outs=(predictions, metrics))
    command, packages = ["harness", *sys.argv[1:]], MODEL_PACKAGES + KERNEL_PACKAGES
    set_determinism(config.runtime, seed=0)
    with (
        joined(config.runtime.device) as team,
        _last_receipt_kept(project.receipt_path(name), project.root / predictions, team.leads),
        record(project, declared, Config, command, packages, config=config, outside=outside) as run,
    ):
        team.from_leader(lambda: None)  # rank 0 may have waited for the lock, past any time-out
        examples = read_labelled(paths.data, config.text, labels)
        _gate_fused_delta(run)
        job = Job(
            base.folder,
            paths.adapter,
            tokenizer,
            examples,
            config.evaluate,
            config.runtime.device,
            classes=config.classes,
            base_name=config.base_name,
            round_base=config.round_base,
            source=base,
        )
        with refusing_wide_bases():
            scored = score_adapter(job, run)
        maker = find_maker(project, str(scored.results.adapter), paths.adapter)
        results = evolve(
            scored.results,
            origin=Maker(stage=maker.stage, receipt=maker.id) if maker else "unknown",
            predictions=predictions,
            base_source=base.describe(),
        )
        run.report(**results.as_json())
        if team.leads:
            write_predictions(project.root / predictions, scored.predictions)
            write_metrics(project.root / metrics, scored.results)
    return run


def _gate_fused_delta(run: Run[Config]) -> None:
    """No pipeline has gated the kernel on this runtime, so its gates run here."""
    if (run.config.evaluate.delta, run.config.runtime.device) != ("fused", "cuda"):
        return
    from harness.gates.engine.gate import Bench
    from harness.gates.engine.jobs import plan, run_jobs
    from harness.gates.engine.results import summarise

    bench = Bench(run.config.runtime)
    jobs = plan("parity", bench, ["delta"], ["fla"]) + plan("repeat", bench, ["delta"], ["fla"])
    found = summarise(run_jobs(jobs), ["fla"], "harness check --device cuda")
    run.report(delta_gates=found.as_json()["gates"])
    if found.failures:
        raise GateFailed("the fused delta did not pass its gates\n" + "\n".join(found.failures))


@contextmanager
def _last_receipt_kept(receipt: Path, predictions: Path, leads: bool) -> Iterator[None]:
    """A refusal writes nothing, so the last score under this name is still true, and stays."""

    def read(path: Path) -> bytes | None:
        return path.read_bytes() if leads and path.is_file() else None

    last, its_predictions = read(receipt), read(predictions)
    try:
        yield
    finally:
        if last and not receipt.exists() and read(predictions) == its_predictions:
            write_atomically(receipt, last)
