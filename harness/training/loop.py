"""The training loop. A step depends on its number and the state before it, and on nothing else."""

import sys
from collections.abc import Callable, Sequence

from attrs import frozen
from torch import Tensor
from tqdm import tqdm

from harness.data.rows import Row
from harness.models.distributed import ALONE, Team
from harness.models.heads import ModelWithHead
from harness.training.batching import split, steps_of
from harness.training.chain import Chain, Step
from harness.training.config import Train
from harness.training.optimizer import Optimizer, Rates, learning_rate
from harness.training.step import Replay, train_step
from harness.training.validation import Curve, Validation


@frozen
class State:
    """All that it takes to go on after the last of `steps`."""

    steps: list[Step]
    tensors: dict[str, Tensor]
    """The optimizer's."""
    curve: Curve | None = None


def train_lora(
    model: ModelWithHead,
    rows: Sequence[Row],
    config: Train,
    *,
    team: Team = ALONE,
    start: State | None = None,
    stop: int | None = None,
    save: Callable[[State], None] | None = None,
    snapshot: Callable[[int, dict[str, Tensor]], None] | None = None,
    validation: Validation | None = None,
    graphs: Replay | None = None,
) -> list[Step]:
    """`save` gets the state every `checkpoint_every` steps, and after the last.

    `snapshot` gets the optimizer's at the start, every `snapshot_every` steps, after the last, and
    after any whose weights may be kept. `stop` ends it after that step, with the same schedule.
    """
    optimizer = Optimizer(model, config.lr, config.weight_decay, config.max_grad_norm)
    chain = Chain(optimizer.weights, start.steps if start else ())
    rows_of, rates = steps_of(rows, config), Rates.of(config, len(rows))
    last = stop or rates.steps

    def ends_after(number: int) -> bool:
        if validation and validation.is_due(number, rates.steps):
            chain.settle()  # a step that was not finite is the error to report
            validation.look(model, optimizer.weights, number)
        return number == last or bool(validation and validation.is_out_of_patience)

    def is_snapshot_due(number: int) -> bool:
        may_be_kept = bool(validation and validation.would_keep(number))
        return number % (config.snapshot_every or last) == 0 or may_be_kept

    number = earlier = len(chain.steps)
    has_ended = False
    if start:
        optimizer.restore(start.tensors)
        if validation:
            validation.resume(start.curve)
        has_ended = ends_after(number)
    elif snapshot:
        snapshot(0, optimizer.state())
    with _progress(number, last, team) as progress:
        while not has_ended:
            number += 1
            optimizer.lr = learning_rate(number, rates)
            parts = split(rows_of(number), config)
            stream = f"{config.seed} {number}" if config.dropout else None
            loss = train_step(
                model,
                optimizer,
                parts,
                packed=config.packing,
                stream=stream,
                team=team,
                graphs=graphs,
            )
            chain.add(loss, optimizer.lr)
            has_ended = ends_after(number)
            if snapshot and (is_snapshot_due(number) or has_ended):
                snapshot(number, optimizer.state())
            if save and (number % config.checkpoint_every == 0 or has_ended):
                curve = validation.curve if validation else None
                save(State(chain.settle(), optimizer.state(), curve))
            if len(chain.steps) > earlier:  # a spot check knows no loss of those before
                progress.set_postfix(loss=f"{chain.steps[-1].loss:.3f}", refresh=False)
            progress.update()
    if validation:
        validation.conclude(optimizer.weights, number, rates.steps)
    return chain.settle()


def _progress(done: int, total: int, team: Team) -> tqdm:
    # In a log file, a line every ten seconds is enough.
    interval = 0.1 if sys.stderr.isatty() else 10
    options = {"unit": "step", "mininterval": interval, "disable": not team.leads}
    return tqdm(desc="train", initial=done, total=total, **options)
