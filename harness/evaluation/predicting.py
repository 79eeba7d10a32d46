"""Run rows through an adapted model in batches, and turn its logits into class names."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from harness.errors import HarnessError
from harness.evaluation.tasks import Task, TokenRow

Forward = Callable[[Tensor, Tensor], dict[str, Tensor]]
_GPU_WIDTHS = 16


@torch.no_grad()
def compute_logits(
    forward: Forward, rows: Sequence[TokenRow], *, batch: int, padding: int, device: str, limit: int
) -> dict[str, Tensor]:
    """In the order of `rows`. Rows of like length share a batch; none is wider than `limit`."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].tokens))
    outputs = []
    for start in tqdm(range(0, len(order), batch), "evaluate", leave=False, disable=None):
        chosen = [rows[index] for index in order[start : start + batch]]
        width = len(chosen[-1].tokens)
        if device != "cpu":
            # Few widths make few graphs. And transformers drops the mask of a batch with no
            # padding, except in a graph, so some padding keeps both on the same kernel.
            width = min(limit, (width // _GPU_WIDTHS + 1) * _GPU_WIDTHS)
        tokens = [row.tokens + [padding] * (width - len(row.tokens)) for row in chosen]
        spans = [(row.start, len(row.tokens)) for row in chosen]
        outputs.append(forward(*(torch.tensor(part, device=device) for part in (tokens, spans))))
    back = torch.tensor(order).argsort()
    return {head: torch.cat([out[head] for out in outputs]).cpu()[back] for head in outputs[0]}


def choose_classes(
    task: Task, logits: dict[str, Tensor], ids: Sequence[str]
) -> list[dict[str, str]]:
    chosen = {}
    for head, names in task.classes.items():
        by_row = logits[head].view(len(ids), len(names))
        # argmax would take a NaN for the largest, and give a score as if nothing were wrong.
        if broken := (~by_row.isfinite().all(dim=1)).nonzero().flatten().tolist():
            raise HarnessError(
                f"the logits of {head} are not finite in {len(broken)} rows, as {ids[broken[0]]}"
            )
        chosen[head] = [names[index] for index in by_row.argmax(dim=1).tolist()]
    return [{head: chosen[head][row] for head in chosen} for row in range(len(ids))]
