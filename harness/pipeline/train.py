"""Train the LoRA adapter and its heads."""

from collections.abc import Sequence

import torch

from harness.data.rows import Row
from harness.errors import UsageError
from harness.gates.require import require_gated
from harness.gates.require_training import require_gated_training
from harness.identity.adapter import Note, digest_adapter
from harness.identity.packages import ALL_PACKAGES
from harness.kernels import nf4
from harness.kernels.packages import hide_fla
from harness.models.determinism import arithmetic_of, set_determinism
from harness.models.distributed import Team, is_under_torchrun, joined, restart_under_torchrun
from harness.models.fsdp import Shards, sharing
from harness.models.heads import ModelWithHead
from harness.models.out_of_memory import if_memory_runs_out
from harness.pipeline import inputs
from harness.pipeline.resuming import Resumable
from harness.pipeline.training_setup import Config, adapt_base, bound, save, training_rows
from harness.project.dvc_yaml import Project
from harness.project.layout import ADAPTER, CURVE, SNAPSHOTS, STEPS
from harness.receipts.results import TrainingResults
from harness.recording.checkpoint_dir import receipt_md5, settle_finished
from harness.recording.process import exiting_on_error
from harness.recording.stage import Run, stage
from harness.recording.tuning import keep_freed_memory
from harness.tasks.interface import Format
from harness.training.batching import encode_rows
from harness.training.chain import write_steps
from harness.training.checkpoints import Checkpoints
from harness.training.graphs import graphs_of, require_capturable
from harness.training.loop import train_lora
from harness.training.lora import trainable
from harness.training.memory import Estimator, Setup
from harness.training.snapshots import require_few_snapshots, snapshot_steps
from harness.training.validation import Validation, write_curve


def main() -> None:
    with (
        stage(Config, packages=ALL_PACKAGES, accept=_accept, outside=inputs.training_inputs) as run,
        joined(run.config.runtime.device) as joined_team,
        if_memory_runs_out(lambda: _memory_advice(run)),
        sharing(joined_team, run.config.runtime.device, run.config.train.shard_base) as shared,
    ):
        team, shards = shared
        if team.size != (ranks := run.config.train.ranks):
            raise UsageError(f"train.ranks is {ranks}, and torchrun started {team.size}")
        hide_fla()
        with arithmetic_of(run.config.runtime) as arithmetic:
            checkpoints = _train(run, team, shards)
        run.report(**arithmetic)
    if team.leads:
        with exiting_on_error("train"):
            checkpoints.finish(receipt_md5(Project.find(), "train"))


def _accept(run: Run[Config]) -> None:
    train = run.config.train
    set_determinism(run.config.runtime, train.seed)
    backends = inputs.backends_in_use(run, train.precision, train.delta)
    backends |= nf4.BACKEND if run.config.model.quantize else {}
    if train.graphs:
        require_capturable(inputs.base_family(run), run.config.kernels.in_use(run.config.runtime))
    require_gated(run.upstream, run.runtime(), backends, train.precision)
    require_gated_training(run.upstream, train.gated)
    if train.snapshot_every:
        run.output(SNAPSHOTS)  # an older dvc.yaml lacks it
    settle_finished(Project.find())
    if train.ranks > 1 and not is_under_torchrun():
        restart_under_torchrun(train.ranks)


def _train(run: Run[Config], team: Team, shards: Shards | None) -> Checkpoints:
    train, form = run.config.train, inputs.row_format(run)
    note, encoded = training_rows(run, team, form)
    held_out, digest = _validation_rows(run, team, form, note)

    planned_steps = train.steps_in_run(len(encoded.rows))
    if train.snapshot_every:
        require_few_snapshots(train.snapshot_every, planned_steps)
    base, note, model = adapt_base(run, note, encoded.rows, held_out, shards=shards)

    keep_freed_memory()
    with bound(run, team, model, encoded.rows, held_out) as usage:
        job = Resumable(run, team, usage, note, digest)
        validation = Validation(held_out, digest, train, team, job.uncounted) if digest else None
        steps = train_lora(
            model,
            encoded.rows,
            train,
            team=team,
            start=job.start,
            save=job.save,
            snapshot=job.snapshot if train.snapshot_every else None,
            validation=validation,
            graphs=graphs_of(model, usage) if train.graphs else None,
        )
    if team.leads:
        save(run, model, note, form, adapter := run.output(ADAPTER))
        write_steps(run.output(STEPS), steps)
        if run.declares(CURVE):
            write_curve(run.output(CURVE), validation.curve.losses if validation else {})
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
        if run.declares(SNAPSHOTS):
            _publish_snapshots(run, job, model, results)
        run.report(**results.as_json())
    return job.checkpoints


def _memory_advice(run: Run[Config]) -> str:
    config, estimator = run.config, Estimator(inputs.base_folder(run))
    setup = Setup.of(config.train, config.data, config.model, config.runtime)
    # Others may hold a part of the device, and the estimate may be too low.
    room = estimator.estimate(setup).total
    if torch.cuda.is_initialized():
        room = min(room, torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0])
    return f"{estimator.advise(setup, room)} Any checkpoints are kept."


def _validation_rows(
    run: Run[Config], team: Team, form: Format, note: Note
) -> tuple[Sequence[Row], str | None]:
    """With the digest of their examples."""
    if not run.config.train.validate_every:
        return (), None
    examples, digest = inputs.validation_for_training(run)
    return encode_rows(examples, form, note, run.config.train, team, "validation").rows, digest


def _publish_snapshots(
    run: Run[Config], job: Resumable, model: ModelWithHead, results: TrainingResults
) -> None:
    kept = results.validation.kept_step if results.validation else results.steps
    every = run.config.train.snapshot_every
    steps = snapshot_steps(every, results.steps, kept) if every else []
    job.snapshots.publish(run.output(SNAPSHOTS), steps, trainable(model))
