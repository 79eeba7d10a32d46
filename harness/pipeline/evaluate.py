"""Score the adapter on the test and validation splits, with adapted-native arithmetic."""

import logging

from attrs import evolve, frozen

from harness.config import Data, Kernels, Model, Runtime
from harness.evaluation.config import Evaluate
from harness.evaluation.reference import write_reference
from harness.evaluation.report import score_table, write_confusion, write_metrics, write_predictions
from harness.evaluation.scorers.interface import Job
from harness.evaluation.scoring import score_adapter
from harness.evaluation.text_metrics import project_sources
from harness.gates.require import require_gated
from harness.kernels.launch.launches import planned
from harness.kernels.packages import hide_fla
from harness.kernels.portable import PORTABLE
from harness.models.determinism import arithmetic_of, set_determinism
from harness.pipeline import inputs
from harness.project.dvc_yaml import Project
from harness.project.layout import PREDICTIONS, REFERENCE
from harness.recording.stage import Run, stage
from harness.recording.tuning import keep_freed_memory

logger = logging.getLogger(__name__)

VALIDATION = "artifacts/evaluate/validation.jsonl"
CONFUSION = "artifacts/evaluate/confusion.json"


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    data: Data
    model: Model
    evaluate: Evaluate

    def __attrs_post_init__(self) -> None:
        self.evaluate.require_possible(self.runtime, self.data)


def main() -> None:
    with stage(
        Config, accept=_require_gates, outside=inputs.named_inputs, sources=_metric_code
    ) as run:
        hide_fla()
        keep_freed_memory()
        with (
            planned(inputs.planned_configs(run, "bf16")),
            arithmetic_of(run.config.runtime) as arithmetic,
        ):
            scored = score_adapter(_job(run), run, reference=run.declares(REFERENCE))
        inputs.require_checked_launches(run, scored.usage.launches, "bf16")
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
        run.report(**results.as_json(), **arithmetic)
    logger.info("\n".join(score_table(scored.results)))


def _metric_code(config: Config) -> list[str]:
    return project_sources(config.evaluate.metrics, Project.find())


def _require_gates(run: Run[Config]) -> None:
    settings = run.config.evaluate
    set_determinism(run.config.runtime, seed=0)
    backend = PORTABLE if run.config.runtime.portable else settings.delta
    delta = {"delta": backend} if settings.arithmetic == "native" else {}
    require_gated(run.upstream, run.runtime(), inputs.backends_in_use(run, "bf16") | delta, "bf16")


def _job(run: Run[Config]) -> Job:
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
    )
