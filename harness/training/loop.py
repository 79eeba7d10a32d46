"""The training loop. A step depends on its number and the state before it, and on nothing else."""

import sys
from collections.abc import Callable, Sequence

import torch
from attrs import frozen
from torch import Tensor
from tqdm import tqdm

from harness.data.batches import micro_batches, shuffled_steps
from harness.data.rows import Row
from harness.models.distributed import ALONE, Team
from harness.models.heads import ModelWithHead
from harness.training.chain import Chain, Step
from harness.training.config import Train
from harness.training.step import make_optimizer, train_step, weights_of


@frozen
class State:
    """All that it takes to go on after the last of `steps`."""

    steps: list[Step]
    tensors: dict[str, Tensor]
    """The vector of `weights`, and AdamW's state by its own names."""


def train_lora(
    model: ModelWithHead,
    rows: Sequence[Row],
    config: Train,
    *,
    team: Team = ALONE,
    start: State | None = None,
    save: Callable[[State], None] | None = None,
) -> list[Step]:
    """`save` gets the state every `checkpoint_every` steps, and after the last."""
    optimizer = make_optimizer(model, config.lr)
    weights = weights_of(optimizer)
    if start:
        _restore(optimizer, start)
    chain = Chain(weights, start.steps if start else ())
    rows_of = shuffled_steps(rows, config.batch, config.seed)
    with _progress(len(chain.steps), config.steps, team) as progress:
        for number in range(len(chain.steps) + 1, config.steps + 1):
            optimizer.param_groups[0]["lr"] = lr = learning_rate(number, config)
            parts = micro_batches(rows_of(number), config.micro_batch, packed=config.packing)
            stream = f"{config.seed} {number}" if config.dropout else None
            loss = train_step(
                model, optimizer, parts, packed=config.packing, stream=stream, team=team
            )
            chain.add(loss, lr)
            if save and (number % config.checkpoint_every == 0 or number == config.steps):
                save(State(chain.settle(), {"weights": weights, **optimizer.state[weights]}))
            if chain.steps:
                progress.set_postfix(loss=f"{chain.steps[-1].loss:.3f}", refresh=False)
            progress.update()
    return chain.settle()


def learning_rate(number: int, config: Train) -> float:
    """A linear rise over the warm-up, then a linear fall that would reach 0 one step later."""
    warmup = round(config.warmup * config.steps)
    if number <= warmup:
        return config.lr * number / warmup
    return config.lr * (config.steps + 1 - number) / (config.steps - warmup)


def _restore(optimizer: torch.optim.Optimizer, state: State) -> None:
    weights = weights_of(optimizer)
    own = {name: tensor.to(weights.device, copy=True) for name, tensor in state.tensors.items()}
    weights.copy_(own.pop("weights"))
    optimizer.state[weights] = own


def _progress(done: int, total: int, team: Team) -> tqdm:
    # In a log file, a line every ten seconds is enough.
    interval = 0.1 if sys.stderr.isatty() else 10
    options = {"unit": "step", "mininterval": interval, "disable": not team.leads}
    return tqdm(desc="train", initial=done, total=total, **options)
