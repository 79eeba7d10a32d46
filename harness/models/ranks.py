"""The ranks of a run under torchrun: gloo on CPUs, NCCL on GPUs."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
from attrs import frozen
from torch import Tensor, distributed

from harness.errors import HarnessError, UsageError

T = TypeVar("T")
TORCHRUN_FLAGS = "HARNESS_TORCHRUN"


@frozen
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            _together(distributed.all_gather_object, values, value)
        return values

    def from_leader(self, make: Callable[[], T]) -> T:
        box: list[Any] = [make() if self.leads else None]
        if self.size > 1:
            _together(distributed.broadcast_object_list, box)
        return box[0]

    def sum_in_order(self, term: Callable[[int], Tensor], count: int) -> Tensor:
        """`term(0) + term(1) + ...`, from the left, whichever rank computes each term.

        An all-reduce adds in an order that depends on the rank count. Here each rank owns a slice
        of the vector, receives that slice of every term, and adds them up in order.
        """
        if self.size == 1:
            total = term(0)
            for index in range(1, count):
                total += term(index)
            return total
        for first in range(0, count, self.size):
            if first + self.rank < count:  # in a last round, a rank with no term sends its previous
                own = term(first + self.rank)
                sent = torch.nn.functional.pad(own, (0, -len(own) % self.size))
            slices = torch.empty_like(sent)
            _together(distributed.all_to_all_single, slices, sent)
            for index, piece in zip(range(first, count), slices.view(self.size, -1), strict=False):
                total = total + piece if index else piece
        _together(distributed.all_gather, list(sent.view(self.size, -1)), total)
        return sent[: len(own)]


ALONE = Team()


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def restart_under_torchrun(ranks: int) -> NoReturn:
    """Become a torchrun agent, whose workers each run this process's command."""
    alone = f"--standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}"
    flags = shlex.split(os.environ.get(TORCHRUN_FLAGS) or alone)
    command = ["--no-python", sys.executable, *sys.orig_argv[1:]]
    # Or torchrun warns that it has set this. The workers take `runtime.threads`.
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *flags, *command])


@contextmanager
def joined(device: str) -> Iterator[Team]:
    """Under torchrun, join the other ranks."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    if device == "cuda":
        local = int(os.environ.get("LOCAL_RANK", "0"))
        if local >= torch.cuda.device_count():
            raise UsageError(f"local rank {local} has no GPU of its own")
        torch.cuda.set_device(local)
    try:
        distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    except ValueError as error:
        raise UsageError(f"WORLD_SIZE is set, but not by torchrun: {error}") from error
    yield Team(distributed.get_rank(), distributed.get_world_size())
    # Not after an error: NCCL's teardown may wait for the ranks that are waiting for this one.
    distributed.destroy_process_group()


def _together(collective: Callable[..., object], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:200]
        raise HarnessError(f"another rank has died, or cannot be reached: {cause}") from error
