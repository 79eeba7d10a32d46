"""Score the adapter on the test and validation splits, with adapted-native arithmetic."""

import logging
from contextlib import nullcontext

from attrs import evolve, field, frozen

from harness.config import Data, Kernels, Model, Runtime
from harness.errors import HarnessError
from harness.evaluation.config import Evaluate
from harness.evaluation.reference import write_reference
from harness.evaluation.report import score_table, write_confusion, write_metrics, write_predictions
from harness.evaluation.scorers.interface import Job
from harness.evaluation.scoring import Scored, score_adapter
from harness.evaluation.text_metrics import project_sources
from harness.gates.require import require_gated
from harness.identity.packages import ALL_PACKAGES
from harness.kernels import nf4
from harness.kernels.launch.launches import planned
from harness.kernels.packages import hide_fla
from harness.kernels.portable import PORTABLE
from harness.models.determinism import arithmetic_of, set_determinism
from harness.models.distributed import ALONE, is_under_torchrun, joined, restart_under_torchrun
from harness.models.fsdp import Shards, sharing
from harness.models.out_of_memory import if_memory_runs_out
from harness.pipeline import inputs
from harness.project.dvc_yaml import Project
from harness.project.layout import PREDICTIONS, REFERENCE
from harness.receipts.base_format import TRAINED_ON, name_base_format
from harness.recording.stage import Run, stage
from harness.recording.tuning import keep_freed_memory

logger = logging.getLogger(__name__)

VALIDATION = "artifacts/evaluate/validation.jsonl"
CONFUSION = "artifacts/evaluate/confusion.json"


@frozen
class Sharding:
    """What this stage reads of `train`. Every rank scores every row, so no bit depends on it."""

    shard_base: bool = False
    ranks: int = 1


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    data: Data
    model: Model
    evaluate: Evaluate
    train: Sharding = field(factory=Sharding)

    def __attrs_post_init__(self) -> None:
        self.evaluate.require_possible(self.runtime, self.data)
        self.evaluate.require_possible_on(self.model, sharded=self.train.shard_base)


def main() -> None:
    with stage(
        Config,
        packages=ALL_PACKAGES,
        accept=_accept,
        outside=inputs.named_inputs,
        sources=_metric_code,
    ) as run:
        hide_fla()
        keep_freed_memory()
        device, is_sharded = run.config.runtime.device, run.config.train.shard_base
        with (
            joined(device) if is_sharded else nullcontext(ALONE) as joined_team,
            if_memory_runs_out(lambda: _memory_advice(run.config)),
            sharing(joined_team, device, is_sharded) as (team, shards),
            planned(inputs.planned_configs(run, "bf16")),
            arithmetic_of(run.config.runtime) as arithmetic,
        ):
            team.from_leader(lambda: None)  # rank 0 may have waited for the lock, past any time-out
            scored = score_adapter(_job(run, shards), run, reference=run.declares(REFERENCE))
            if len(set(team.gather(scored.results.logits))) > 1:
                raise HarnessError("the ranks scored the same rows, and their logits differ")
        inputs.require_checked_launches(run, scored.usage.launches, "bf16")
        if team.leads:
            _write(run, scored)
            run.report(**arithmetic)
    if team.leads:
        lines, results = score_table(scored.results), scored.results
        if held := name_base_format(results.base, results.install.get(TRAINED_ON)):
            lines.append(f"the adapter ran on {held}")
        logger.info("\n".join(lines))


def _write(run: Run[Config], scored: Scored) -> None:
    write_predictions(run.output(PREDICTIONS), scored.predictions)
    write_predictions(run.output(VALIDATION), scored.validation)
    if run.declares(CONFUSION):
        write_confusion(run.output(CONFUSION), scored.predictions)
    if scored.reference:
        write_reference(run.output(REFERENCE), scored.reference)
    write_metrics(run.output("artifacts/evaluate/metrics.json"), scored.results)
    validation = scored.results.validation
    results = evolve(
        scored.results,
        predictions=PREDICTIONS,
        validation=evolve(validation, predictions=VALIDATION) if validation else None,
        launch_configs=scored.usage.launches.sorted_configs(),
    )
    run.report(**results.as_json())


def _memory_advice(config: Config) -> str:
    settings = config.evaluate
    ways = [f"lower evaluate.batch from {settings.batch}"] * (settings.batch > 1)
    ways += ["set evaluate.graphs: false"] * settings.graphs
    if config.model.quantize and not settings.is_quantized(config.model):
        ways.append("leave out evaluate.base_format")
    ways += ["spread the base over more GPUs, with train.shard_base and train.ranks"]
    return f"The adapter is kept. To score it, {', or '.join(ways)}."


def _metric_code(config: Config) -> list[str]:
    return project_sources(config.evaluate.metrics, Project.find())


def _accept(run: Run[Config]) -> None:
    settings = run.config.evaluate
    set_determinism(run.config.runtime, seed=0)
    backend = PORTABLE if run.config.runtime.portable else settings.delta
    delta = {"delta": backend} if settings.arithmetic == "native" else {}
    backends = inputs.backends_in_use(run, "bf16") | delta
    backends |= nf4.BACKEND if settings.is_quantized(run.config.model) else {}
    require_gated(run.upstream, run.runtime(), backends, "bf16")
    if run.config.train.ranks > 1 and not is_under_torchrun():
        restart_under_torchrun(run.config.train.ranks)


def _job(run: Run[Config], shards: Shards | None) -> Job:
    return Job(
        base=inputs.base_folder(run),
        adapter=run.input("artifacts/train/adapter"),
        tokenizer=inputs.tokenizer_place(run),
        examples=inputs.read_split(run, "test"),
        validation=inputs.read_split(run, "validation"),
        settings=run.config.evaluate,
        device=run.config.runtime.device,
        task=run.config.data.task,
        use=run.config.kernels.in_use(run.config.runtime),
        round_base=run.config.model.round_to_bf16,
        remote_code=run.config.model.remote_code,
        generic=run.config.model.is_generic,
        format=inputs.row_format(run),
        shards=shards,
    )
