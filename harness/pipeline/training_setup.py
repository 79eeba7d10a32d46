"""From a training's inputs to its rows and its model. A spot check sets them up in the same way."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from attrs import evolve, frozen

from harness.config import Data, Kernels, Model, Runtime
from harness.data.rows import Encoded, Row, require_rows_fit
from harness.identity.adapter import Note
from harness.kernels.launch.launches import planned
from harness.kernels.usage import Usage
from harness.models.distributed import Team
from harness.models.families import family_of
from harness.models.fsdp import Shards
from harness.models.heads import ModelWithHead
from harness.models.loading import Base, longest_row
from harness.models.placement import unquantized
from harness.models.quantization import SENSITIVE
from harness.pipeline import inputs
from harness.pipeline.inputs import Inputs
from harness.tasks import TASKS
from harness.tasks.interface import Format
from harness.training.batching import encode_rows, split, steps_of
from harness.training.config import Train
from harness.training.lora import add_lora, save_adapter
from harness.training.recompute import describe_choice, fit_budget, recompute_layers
from harness.training.step import precompile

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


def training_rows(run: Inputs, team: Team, form: Format) -> tuple[Note, Encoded]:
    examples = inputs.read_split(run, "train")
    note = form.make_note(examples)
    return note, encode_rows(examples, form, note, run.config.train, team, "training")


def adapt_base(
    run: Inputs, note: Note, *rows: Sequence[Row], shards: Shards | None = None
) -> tuple[Base, Note, ModelWithHead]:
    """The model as the seed starts it, and the note with its base. All `rows` must fit it."""
    config: Config = run.config
    base, identity = inputs.load_identified_base(run, shards)
    family = None if base.family.is_bound else base.family.name
    note, train = evolve(note, base=identity, root=base.root, family=family), config.train
    if config.model.quantize:
        note = evolve(note, skip_modules=unquantized(base.backbone, SENSITIVE))
    for split_rows in rows:
        require_rows_fit(split_rows, longest_row(base.model.config), base.vocabulary)
    base.place(config.runtime.device, train.precision)
    torch.manual_seed(train.seed)  # loading may have drawn from it
    model = add_lora(
        base,
        TASKS[config.data.task].make_head(base.model, note),
        rank=train.rank,
        alpha=train.alpha,
        dropout=train.dropout,
        targets=train.gated.targets,
        rslora=train.rslora,
    )
    if train.gradient_checkpointing or train.memory_gib:  # a budget starts from the least
        recompute_layers(model, graphs=train.graphs)
    return base, note, model


@contextmanager
def bound(
    run: Inputs, team: Team, model: ModelWithHead, rows: Sequence[Row], held_out: Sequence[Row] = ()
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


def save(run: Inputs, model: ModelWithHead, note: Note, form: Format, folder: Path) -> None:
    named, hub = run.config.model, {}
    if named.revision:
        hub = {"base_model_name_or_path": named.base, "revision": named.revision}
    save_adapter(model, folder, note, hub, (form, inputs.tokenizer_place(run)))
