"""Train the LoRA adapter and its heads."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from attrs import evolve, frozen

from harness.config import Data, Kernels, Model, Runtime
from harness.data.rows import Encoded, Row, require_rows_fit
from harness.errors import UsageError
from harness.gates.require import require_gated
from harness.gates.require_training import require_gated_training
from harness.identity.adapter import Note, digest_adapter
from harness.kernels.launch.launches import planned
from harness.kernels.packages import hide_fla
from harness.kernels.usage import Usage
from harness.models.determinism import set_determinism
from harness.models.distributed import Team, is_under_torchrun, joined, restart_under_torchrun
from harness.models.families import family_of
from harness.models.heads import ModelWithHead
from harness.models.loading import Base, longest_row
from harness.pipeline import inputs
from harness.pipeline.resuming import Resumable
from harness.project.dvc_yaml import Project
from harness.project.layout import CURVE, STEPS
from harness.receipts.results import TrainingResults
from harness.recording.checkpoint_dir import receipt_md5, settle_finished
from harness.recording.process import exiting_on_error
from harness.recording.stage import Run, stage
from harness.recording.tuning import keep_freed_memory
from harness.tasks import TASKS
from harness.tasks.interface import Format
from harness.training.batching import encode_rows, split, steps_of
from harness.training.chain import write_steps
from harness.training.checkpoints import Checkpoints
from harness.training.config import Train
from harness.training.graphs import Graphs, require_capturable
from harness.training.loop import train_lora
from harness.training.lora import add_lora, save_adapter
from harness.training.recompute import describe_choice, fit_budget, recompute_layers
from harness.training.step import precompile
from harness.training.validation import Validation, write_curve

logger = logging.getLogger(__name__)


@frozen
class Config:
    runtime: Runtime
    kernels: Kernels
    data: Data
    model: Model
    train: Train

    def __attrs_post_init__(self) -> None:
        self.train.require_possible(self.runtime)


def main() -> None:
    with (
        stage(Config, accept=_accept, outside=inputs.named_inputs) as run,
        joined(run.config.runtime.device) as team,
    ):
        if team.size != (ranks := run.config.train.ranks):
            raise UsageError(f"train.ranks is {ranks}, and torchrun started {team.size}")
        checkpoints = _train(run, team)
    if team.leads:
        with exiting_on_error("train"):
            checkpoints.finish(receipt_md5(Project.find(), "train"))


def _accept(run: Run[Config]) -> None:
    train = run.config.train
    set_determinism(run.config.runtime, train.seed)
    backends = inputs.backends_in_use(run, train.precision, train.delta)
    if train.graphs:
        require_capturable(inputs.base_family(run), run.config.kernels.use)
    require_gated(run.upstream, run.runtime(), backends, train.precision)
    require_gated_training(run.upstream, train.gated)
    settle_finished(Project.find())
    if train.ranks > 1 and not is_under_torchrun():
        restart_under_torchrun(train.ranks)


def _train(run: Run[Config], team: Team) -> Checkpoints:
    hide_fla()
    train, form = run.config.train, inputs.row_format(run)
    note, encoded = _training_rows(run, team, form)
    held_out, digest = _validation_rows(run, team, form, note)

    base, identity = inputs.load_identified_base(run)
    family = None if base.family.is_bound else base.family.name
    note = evolve(note, base=identity, root=base.root, family=family)
    for rows in (encoded.rows, held_out):
        require_rows_fit(rows, longest_row(base.model.config), base.vocabulary)
    model = _adapt(base, note, run.config)

    keep_freed_memory()
    with _bound(run, team, model, encoded.rows, held_out) as usage:
        job = Resumable(run, team, usage, note, digest)
        validation = Validation(held_out, digest, train, team, job.uncounted) if digest else None
        steps = train_lora(
            model,
            encoded.rows,
            train,
            team=team,
            start=job.start,
            save=job.save,
            validation=validation,
            graphs=Graphs(model, usage) if train.graphs else None,
        )
    if team.leads:
        adapter = _save(run, model, note, form)
        write_steps(run.output(STEPS), steps)
        if run.declares(CURVE):
            write_curve(run.output(CURVE), validation.curve.losses if validation else {})
        planned_steps = train.steps_in_run(len(encoded.rows))
        results = TrainingResults(
            **job.record_segments(),
            adapter=digest_adapter(adapter),
            base=note.base,
            family=base.family.name,
            left_out=base.left_out,
            format=note.format,
            rows=len(encoded.rows),
            truncated=encoded.truncated,
            steps=len(steps),
            final_loss=round(steps[-1].loss, 6),
            chain=steps[-1].link,
            validation=validation.results(steps, planned_steps) if validation else None,
            extra=form.results(),
        )
        run.report(**results.as_json())
    return job.checkpoints


def _training_rows(run: Run[Config], team: Team, form: Format) -> tuple[Note, Encoded]:
    examples = inputs.read_split(run, "train")
    note = form.make_note(examples)
    return note, encode_rows(examples, form, note, run.config.train, team, "training")


def _validation_rows(
    run: Run[Config], team: Team, form: Format, note: Note
) -> tuple[Sequence[Row], str | None]:
    """With the digest of their examples."""
    if not run.config.train.validate_every:
        return (), None
    examples, digest = inputs.validation_for_training(run)
    return encode_rows(examples, form, note, run.config.train, team, "validation").rows, digest


def _save(run: Run[Config], model: ModelWithHead, note: Note, form: Format) -> Path:
    folder, named, hub = run.output("artifacts/train/adapter"), run.config.model, {}
    if named.revision:
        hub = {"base_model_name_or_path": named.base, "revision": named.revision}
    save_adapter(model, folder, note, hub, (form, inputs.tokenizer_place(run)))
    return folder


@contextmanager
def _bound(
    run: Run[Config], team: Team, model: ModelWithHead, rows: Sequence[Row], held_out: Sequence[Row]
) -> Iterator[Usage]:
    train, device, family = run.config.train, run.config.runtime.device, family_of(model.backbone)
    backends = inputs.backends_in_use(run, train.precision, train.delta)
    with planned(inputs.planned_configs(run, train.precision)):
        part, *_ = split(steps_of(rows, train)(1), train)
        precompile(model, part, backends, packed=train.packing)
        if train.memory_gib:
            with family.bind(backends, device):
                choice = fit_budget(model, rows, train, train.memory_gib, held_out)
            if team.leads:
                logger.info(f"train: in {train.memory_gib:g} GiB, {describe_choice(choice)}")
        with family.bind(backends, device) as usage:
            yield usage


def _adapt(base: Base, note: Note, config: Config) -> ModelWithHead:
    train = config.train
    base.place(config.runtime.device, train.precision)
    torch.manual_seed(train.seed)  # loading may have drawn from it
    head = TASKS[config.data.task].make_head(base.model, note)
    model = add_lora(
        base,
        head,
        rank=train.rank,
        alpha=train.alpha,
        dropout=train.dropout,
        targets=train.gated.targets,
        rslora=train.rslora,
    )
    if train.gradient_checkpointing or train.memory_gib:  # a budget starts from the least
        recompute_layers(model)
    return model
