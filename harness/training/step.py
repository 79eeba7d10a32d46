"""One training step. The gates run this very code."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.nn.functional import cross_entropy

from harness.data.batches import MISSING, Row, collate
from harness.models.classifier import Classifier
from harness.training.lora import trainable

_MAX_GRADIENT_NORM = 1.0


def make_optimizer(model: Classifier, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(trainable(model).values(), lr=lr, weight_decay=0.0, foreach=True)


def train_step(
    model: Classifier, optimizer: torch.optim.Optimizer, parts: Sequence[Sequence[Row]]
) -> float:
    """Gives the loss, or NaN if a gradient is not finite: the update is then spoilt too."""
    optimizer.zero_grad()
    loss = accumulate_gradients(model, parts)
    norm = torch.nn.utils.clip_grad_norm_(trainable(model).values(), _MAX_GRADIENT_NORM)
    optimizer.step()
    return torch.where(norm.isfinite(), loss, torch.nan).item()


def accumulate_gradients(model: Classifier, parts: Sequence[Sequence[Row]]) -> torch.Tensor:
    """Add the gradients of a step that is split into micro-batches, and return its loss."""
    device = next(model.parameters()).device
    counts = count_present_labels(row for part in parts for row in part)
    total = torch.zeros((), device=device)
    for part in parts:
        batch = collate(part, device)
        loss = summed_loss(model(batch.tokens, batch.lengths), batch.labels, counts)
        loss.backward()
        total += loss.detach()
    return total


def count_present_labels(rows: Iterable[Row]) -> Counter[str]:
    return Counter(head for row in rows for head, label in row.labels.items() if label != MISSING)


def summed_loss(
    logits: Mapping[str, torch.Tensor], labels: Mapping[str, torch.Tensor], counts: Counter[str]
) -> torch.Tensor:
    """Each head is divided by its labels in the whole step, so the split cannot change the loss."""
    losses = [
        cross_entropy(logits[head], labels[head], ignore_index=MISSING, reduction="none").sum()
        / max(counts[head], 1)
        for head in logits
    ]
    return torch.stack(losses).sum()
