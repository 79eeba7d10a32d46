"""The training loop, with a hash chain over its steps."""

import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from attrs import frozen
from blake3 import blake3
from tqdm import tqdm

from harness.config import Train
from harness.data.batches import Row, micro_batches, shuffled_steps
from harness.errors import HarnessError
from harness.identity.weights import tensor_bytes
from harness.models.classifier import Classifier
from harness.training.lora import trainable
from harness.training.step import make_optimizer, train_step


@frozen
class Step:
    number: int
    loss: float
    lr: float
    link: str
    """BLAKE3 of the last link, this loss, and every trained tensor after this step."""


def train_lora(model: Classifier, rows: Sequence[Row], config: Train) -> list[Step]:
    model.train()
    optimizer = make_optimizer(model, config.lr)
    batches = shuffled_steps(rows, config.batch, config.seed)
    steps: list[Step] = []
    # In a log file, a line every ten seconds is enough.
    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(range(1, config.steps + 1), "train", unit="step", mininterval=interval) as progress:
        for number in progress:
            optimizer.param_groups[0]["lr"] = lr = learning_rate(number, config)
            loss = train_step(model, optimizer, micro_batches(next(batches), config.micro_batch))
            if not math.isfinite(loss):
                raise HarnessError(f"at step {number} the loss or a gradient is not finite")
            link = chain_link(steps[-1].link if steps else "", loss, trainable(model).values())
            steps.append(Step(number, loss, lr, link))
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return steps


def learning_rate(number: int, config: Train) -> float:
    """A linear rise over the warm-up, then a linear fall that would reach 0 one step later."""
    warmup = round(config.warmup * config.steps)
    if number <= warmup:
        return config.lr * number / warmup
    return config.lr * (config.steps + 1 - number) / (config.steps - warmup)


def chain_link(previous: str, loss: float, tensors: Iterable[torch.Tensor]) -> str:
    link = blake3(f"{previous} {loss.hex()}".encode())
    link.update(tensor_bytes(torch.cat([tensor.detach().flatten() for tensor in tensors])))
    return link.hexdigest()


def write_steps(path: Path, steps: Iterable[Step]) -> None:
    lines = (f"{step.number},{step.loss:.6g},{step.lr:.6g},{step.link}\n" for step in steps)
    path.write_text("step,loss,lr,link\n" + "".join(lines))
