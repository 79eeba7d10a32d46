"""`train.graphs`: the backbone's forward and backward as CUDA graphs, a pair for each bucket.

On short rows the host takes longer to launch a step's kernels than the GPU takes to run them. The
head and its loss stay outside the graphs, as their shapes follow the labels.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial

import torch
from attrs import frozen
from torch import Tensor

from harness.data.batches import Batch, collate_filled, collate_widened
from harness.data.rows import Row
from harness.errors import UsageError
from harness.kernels.capturing import capturing, require_same_bits
from harness.kernels.packing import Packing
from harness.kernels.portable import PORTABLE
from harness.kernels.portable.mode import is_portable
from harness.kernels.usage import Usage
from harness.models.families.interface import ModelFamily
from harness.models.heads import ModelWithHead, pick
from harness.models.loading import longest_row
from harness.training.step import Replay, batch_gradient, head_loss

_CAPTURABLE = {("attention", "flash"), ("gdn", "fla")} | {
    (kernel, "fused") for kernel in ("attention", "conv", "norm", "glu", "lora")
}
"""These read the rows' bounds on the GPU alone."""
_TURN_OFF = "turn train.graphs off"


def uncapturable(family: ModelFamily, use: str) -> str | None:
    """What a graph of this family's models cannot hold, and the remedy. `use` is `kernels.use`."""
    if not family.is_bound:
        return f"the generic family's code: {_TURN_OFF}"
    for kernel, backend in family.backends(use, "cuda", "bf16", "fused").items():
        if use != PORTABLE and (kernel, backend) not in _CAPTURABLE:
            remedy = "set kernels.use: fla" if kernel == "gdn" else _TURN_OFF
            return f"the {backend} back end of {kernel}: {remedy}"
    return None


def require_capturable(family: ModelFamily, use: str) -> None:
    if cause := uncapturable(family, use):
        raise UsageError(f"a CUDA graph cannot hold {cause}")


def graphs_of(model: ModelWithHead, usage: Usage) -> Replay:
    """A portable run may move to a CPU, where the same filled rows give the graphs' bits."""
    on_gpu = next(model.parameters()).is_cuda
    return Graphs(model, usage) if on_gpu else partial(filled_gradient, model)


def filled_gradient(model: ModelWithHead, rows: Sequence[Row], counts: Counter[str]) -> Tensor:
    """What CUDA graphs must give, without them."""
    return batch_gradient(model, _fill(model, rows)[1], counts)


def _fill(model: ModelWithHead, rows: Sequence[Row]) -> tuple[Hashable, Batch]:
    """With its bucket. The portable kernels would pad each filler row to the longest row."""
    device = next(model.parameters()).device
    if not is_portable():
        return collate_filled(rows, device)
    batch = collate_widened(rows, device, longest_row(model.backbone.config))
    return batch.tokens.shape, batch


@frozen
class _Captured:
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    tokens: Tensor
    packing: Packing | None
    hidden: Tensor
    """The forward writes the hidden states here, and the backward finds their gradient here."""
    usage: Usage
    """What one replay of the two stands for."""


class Graphs:
    """A graph reads the trained tensors in place. `usage` counts a replay as the calls in it."""

    def __init__(self, model: ModelWithHead, usage: Usage) -> None:
        self._model, self._usage = model, usage
        self._factors, self._heads = (
            [tensor for tensor in part.parameters() if tensor.requires_grad]
            for part in (model.backbone, model.heads)
        )
        self._gradient = self._factors[0].new_empty(sum(map(torch.numel, self._factors)))
        # All graphs share their memory, for a pair's results are used before the next runs.
        self._pool = torch.cuda.graph_pool_handle()
        self.captured: dict[Hashable, _Captured] = {}

    def __call__(self, rows: Sequence[Row], counts: Counter[str]) -> Tensor:
        """As `batch_gradient`. A bucket's first rows also run without a graph, as a check."""
        bucket, batch = _fill(self._model, rows)
        if bucket in self.captured:
            return self._replay(self.captured[bucket], batch, counts)
        try:
            with torch.random.fork_rng([self._gradient.device]), self._usage.set_aside():
                eager = batch_gradient(self._model, batch, counts)
                self.captured[bucket] = self._capture(batch)
        except torch.OutOfMemoryError as error:
            raise UsageError(
                f"the GPU has no room for a CUDA graph of {batch.tokens.numel():,} tokens, beside "
                f"{len(self.captured)} others: lower train.micro_batch, or {_TURN_OFF}"
            ) from error
        replayed = self._replay(self.captured[bucket], batch, counts)
        if eager.isfinite().all():  # or else it is the step's error to report
            require_same_bits(replayed, eager)
        return replayed

    def _capture(self, batch: Batch) -> _Captured:
        tokens, packing = batch.tokens.clone(), batch.packing and batch.packing.on_device_alone()
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with self._usage.set_aside() as usage:
            with capturing(forward, self._pool, _TURN_OFF):
                output = self._model.hidden(tokens, packing)
                hidden = output.detach().clone()
            with capturing(backward, self._pool, _TURN_OFF):
                found = torch.autograd.grad(output, self._factors, hidden, materialize_grads=True)
                torch.cat([gradient.flatten() for gradient in found], out=self._gradient)
        return _Captured(forward, backward, tokens, packing, hidden, usage)

    def _replay(self, captured: _Captured, batch: Batch, counts: Counter[str]) -> Tensor:
        captured.tokens.copy_(batch.tokens)
        if captured.packing and batch.packing:
            captured.packing.overwrite(batch.packing)
        captured.forward.replay()
        hidden = captured.hidden.detach().requires_grad_()
        loss = head_loss(self._model, pick(hidden, batch.places), batch, counts)
        dhidden, *heads = torch.autograd.grad(loss, [hidden, *self._heads], materialize_grads=True)
        captured.hidden.copy_(dhidden)
        captured.backward.replay()
        self._usage.add(captured.usage)
        return torch.cat([self._gradient, *(each.flatten() for each in heads), loss.detach()[None]])
