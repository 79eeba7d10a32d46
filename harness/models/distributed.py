"""The ranks of a run under torchrun: gloo on CPUs, NCCL on GPUs."""

import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
from attrs import field, frozen
from torch import Tensor, distributed
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from harness.errors import HarnessError, UsageError, one_line
from harness.identity.runtime import local_rank

T = TypeVar("T")
TORCHRUN_FLAGS = "HARNESS_TORCHRUN"
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}

# Rank 0 may wait for a lock that another training holds. This is near the most that poll() takes.
_PATIENCE = timedelta(days=20)
_WAITS = itertools.count()
_OF_NCCL_ITSELF = re.compile(r"nccl(System|Internal|UnhandledCuda)Error|ncclInvalid")
_PEER_IS_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|connection was likely closed|broken pipe|timed out"
    r"|ncclRemoteError",
    re.IGNORECASE,
)


@frozen
class Team:
    rank: int = 0
    size: int = 1
    _store: Store | None = field(default=None, eq=False, repr=False)
    before_exchange: Callable[[], None] = field(default=lambda: None, eq=False, repr=False)
    """With a sharded base, a rank that is done must still hand the others its weights."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        self.before_exchange()
        values = [value] * self.size
        if self.size > 1:
            together(distributed.all_gather_object, values, value)
        return values

    def from_leader(self, make: Callable[[], T]) -> T:
        """`make` may take longer than a collective may. It must read no sharded weight."""
        self.before_exchange()
        box: list[Any] = [make() if self.leads else None]
        if self._store is not None:
            together(_wait_for_leader, self._store, self.rank)
        if self.size > 1:
            together(distributed.broadcast_object_list, box)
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
            self.before_exchange()
            slices = torch.empty_like(sent)
            together(distributed.all_to_all_single, slices, sent)
            for index, piece in zip(range(first, count), slices.view(self.size, -1), strict=False):
                total = total + piece if index else piece
        together(distributed.all_gather, list(sent.view(self.size, -1)), total)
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
        local = local_rank()
        if local >= torch.cuda.device_count():
            raise UsageError(f"local rank {local} has no GPU of its own")
        torch.cuda.set_device(local)
    backend = BACKENDS[device]
    try:
        team = _join(backend)
    except ValueError as error:
        raise UsageError(f"WORLD_SIZE is set, but not by torchrun: {error}") from error
    except RuntimeError as error:
        raise UsageError(f"the ranks cannot join over {backend}: {_cause(error)}") from error
    yield team
    # Not after an error: NCCL's teardown may wait for the ranks that are waiting for this one.
    distributed.destroy_process_group()


def _join(backend: str) -> Team:
    usual = distributed.default_pg_timeout
    # Rank 0 comes only once it has the stage's lock, and it may be the one to serve the store.
    # If it dies before then, only torchrun would end the wait.
    timeout = _PATIENCE if is_under_torchrun() and os.environ.get("RANK") != "0" else usual
    shared, rank, size = next(rendezvous("env://", timeout=timeout))
    # torchrun's store outlives the workers that it restarts.
    store = PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), shared)
    _wait_for_leader(store, rank)
    store.set_timeout(usual)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    return Team(rank, size, store)


def _wait_for_leader(store: Store, rank: int) -> None:
    """Outside the process group, whose time-out would end the wait. The store ends with rank 0."""
    key = f"leader-is-ready-{next(_WAITS)}"
    if rank == 0:
        store.set(key, "")
    else:
        store.wait([key], _PATIENCE)


def together(collective: Callable[..., object], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        # NCCL sets itself up in the first collective of each kind.
        if _OF_NCCL_ITSELF.search(str(error)):
            what = "NCCL cannot connect the GPUs (run it with NCCL_DEBUG=WARN to see more)"
        elif isinstance(error, distributed.DistNetworkError) or _PEER_IS_GONE.search(str(error)):
            what = "another rank has died, or cannot be reached"
        else:
            what = "an exchange between the ranks failed"
        raise HarnessError(f"{what}: {_cause(error)}") from error


def _cause(error: RuntimeError) -> str:
    """NCCL gives its reason on the last line, and torch may add a C++ traceback."""
    return one_line(str(error).partition("Exception raised from")[0])[:600]
