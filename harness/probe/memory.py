"""Say before the gates that a training cannot fit in memory."""

import logging
import os
from pathlib import Path

from harness.errors import UsageError
from harness.identity.runtime import gpu_bytes
from harness.probe.params import Params
from harness.training.memory import GIB, Estimator, Setup, in_gib

logger = logging.getLogger(__name__)

_CUDA_ITSELF = GIB // 2


def require_room(base: Path, params: Params) -> None:
    """The rows are not tokenized yet, so it only warns if shorter ones might fit.

    On a CPU it never refuses, for there may be swap.
    """
    train, estimator = params.train, Estimator(base)
    setup = Setup.of(train, params.data, params.model, params.runtime)
    needed = estimator.estimate(setup)
    if setup.on_gpu:
        room, place = float(gpu_bytes() - _CUDA_ITSELF), "the GPU has"
    else:
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / train.ranks
        place = "each rank has"
    if train.memory_gib and train.memory_gib * GIB < room:
        room, place = train.memory_gib * GIB, "train.memory_gib allows"
    if needed.total <= room:
        logger.info(f"probe: a training step needs up to about {in_gib(needed.total)}")
        return
    rest = f"and {place} {in_gib(room)}. {estimator.advise(setup, room)}"
    if setup.on_gpu and needed.fixed > room:
        held = in_gib(needed.fixed)
        raise UsageError(f"the base, the adapter and the optimizer alone need about {held}, {rest}")
    rows = f"rows of {setup.max_tokens:,} tokens (data.max_tokens)"
    logger.warning(f"probe: on {rows}, a training step needs about {in_gib(needed.total)}, {rest}")
