"""Shorten the way to the first step on a GPU."""

from collections.abc import Mapping, Sequence

import torch

from harness.data.rows import Row
from harness.kernels.binding import uses_triton
from harness.kernels.launch.compiling import compiling_only
from harness.models.families import family_of
from harness.models.heads import ModelWithHead
from harness.training.step import loss_and_gradient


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
