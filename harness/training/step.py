"""One training step. The gates run this very code."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from blake3 import blake3
from torch import Tensor

from harness.data.batches import Batch, collate
from harness.data.rows import MISSING, Row
from harness.kernels.cpu_products import quick_bf16_products
from harness.kernels.launch.compiling import compiling_only
from harness.kernels.usage import uses_triton
from harness.models.distributed import ALONE, Team
from harness.models.families import family_of
from harness.models.heads import ModelWithHead
from harness.training.lora import trainable, without_dropout
from harness.training.optimizer import Optimizer

Replay = Callable[[Sequence[Row], Counter[str]], Tensor]
"""What `batch_gradient` gives for these rows, from CUDA graphs."""


def train_step(
    model: ModelWithHead,
    optimizer: Optimizer,
    parts: Sequence[Sequence[Row]],
    *,
    packed: bool = False,
    stream: str | None = None,
    team: Team = ALONE,
    graphs: Replay | None = None,
) -> Tensor:
    """Gives the loss, or NaN if a gradient is not finite. Nothing here waits for the device."""
    loss, gradient = loss_and_gradient(
        model, parts, packed=packed, stream=stream, team=team, graphs=graphs
    )
    norm = optimizer.step(gradient)
    return torch.where(norm.isfinite(), loss, torch.nan)


def loss_and_gradient(
    model: ModelWithHead,
    parts: Sequence[Sequence[Row]],
    *,
    packed: bool = False,
    stream: str | None = None,
    team: Team = ALONE,
    graphs: Replay | None = None,
) -> tuple[Tensor, Tensor]:
    """Of a step in micro-batches. `stream` seeds each one's dropout, whichever rank runs it."""
    tensors = list(trainable(model).values())
    counts = count_present_labels(row for part in parts for row in part)

    def of_part(index: int) -> Tensor:
        if index >= len(parts):
            # For a rank that a short step leaves idle. Adding -0.0 changes no bit, and 0.0 may.
            return tensors[0].new_full((sum(map(torch.numel, tensors)) + 1,), -0.0)
        if stream is not None:
            torch.manual_seed(int.from_bytes(blake3(f"{stream} {index}".encode()).digest(8)))
        if graphs:
            return graphs(parts[index], counts)
        batch = collate(parts[index], tensors[0].device, packed=packed)
        return batch_gradient(model, batch, counts)

    total = team.sum_in_order(of_part, max(len(parts), team.size))
    return total[-1], total[:-1]


def batch_gradient(model: ModelWithHead, batch: Batch, counts: Counter[str]) -> Tensor:
    """One vector: the gradient of each trained tensor, and last the loss."""
    with quick_bf16_products(next(model.backbone.parameters())):
        loss = _batch_loss(model, batch, counts)
        gradients = torch.autograd.grad(loss, [*trainable(model).values()], materialize_grads=True)
    return torch.cat([*(gradient.flatten() for gradient in gradients), loss.detach()[None]])


def loss_alone(
    model: ModelWithHead, rows: Sequence[Row], counts: Counter[str], *, packed: bool
) -> Tensor:
    """A micro-batch's share of the loss of rows that have `counts` labels, with dropout off."""
    with torch.no_grad(), without_dropout(model):
        batch = collate(rows, next(model.parameters()).device, packed=packed)
        return _batch_loss(model, batch, counts)


def count_present_labels(rows: Iterable[Row]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for row in rows:
        for head, labels in row.targets.items():
            counts[head] += len(labels) - labels.count(MISSING)
    return counts


def _batch_loss(model: ModelWithHead, batch: Batch, counts: Counter[str]) -> Tensor:
    hidden = model.hidden_at(batch.tokens, batch.places, batch.packing)
    return head_loss(model, hidden, batch, counts)


def head_loss(model: ModelWithHead, hidden: Tensor, batch: Batch, counts: Counter[str]) -> Tensor:
    """`hidden` is of the batch's places."""
    losses, size = [], model.places_at_once
    # In pieces, so that only one piece's logits over a vocabulary are held at a time.
    for index, piece in enumerate(hidden.split(size)):
        places = slice(index * size, (index + 1) * size)
        labels = {head: each[places] for head, each in batch.labels.items()}
        losses.append(model.heads.loss(piece, labels, counts))
    return torch.stack(losses).sum()


def precompile(
    model: ModelWithHead, rows: Sequence[Row], backends: Mapping[str, str], *, packed: bool
) -> None:
    """Compile the kernels of one micro-batch side by side. It leaves the model as it was."""
    if not uses_triton(backends):
        return
    with (
        torch.random.fork_rng([torch.cuda.current_device()]),
        compiling_only(),
        family_of(model.backbone).bind(backends, "cuda"),
    ):
        loss_and_gradient(model, [rows], packed=packed)
