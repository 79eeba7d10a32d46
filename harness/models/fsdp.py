"""Frozen weights that FSDP2 spreads over the ranks, and gathers a layer at a time.

FSDP2's own hooks need every rank to run the same passes, and cover no weight that is read outside
its module's `forward`. Here a layer is gathered when one of its weights is used. The ranks first
agree on which layer that is, and one with no work left joins in until the others have none.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from attrs import evolve, frozen
from torch import Tensor, distributed, nn

from harness.kernels.lazy import Source, lazy
from harness.models.distributed import BACKENDS, Team, together

_IDLE = -1


class Shards:
    def __init__(self, device: str) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self.device = torch.empty(0, device=device).device
        self._mesh = init_device_mesh(device, (distributed.get_world_size(),))
        self._layers: list[Any] = []
        self._gathered = _IDLE

    def own_rows(self, count: int) -> slice:
        """FSDP2 cuts as `torch.chunk` does."""
        size = -(-count // self._mesh.size())
        first = self._mesh.get_local_rank() * size
        return slice(min(first, count), min(first + size, count))

    @torch.no_grad()
    def add_layer(self, parts: Sequence[tuple[Tensor, int]]) -> list[Tensor]:
        """From this rank's rows of each tensor, and their count on all ranks, to lazy wholes."""
        from torch.distributed.fsdp import fully_shard

        layer: Any = nn.Module()
        for index, (own, count) in enumerate(parts):
            held = _as_floats(own)
            whole = held.new_empty(count, *held.shape[1:], device="meta")
            layer.register_parameter(str(index), nn.Parameter(whole, requires_grad=False))
        fully_shard(layer, mesh=self._mesh).to_empty(device=self.device)
        wholes = []
        for index, (own, count) in enumerate(parts):
            layer._parameters[str(index)].to_local().copy_(_as_floats(own))
            shape, place = (count, *own.shape[1:]), (len(self._layers), str(index))
            source = Sharded(self, place, own.dtype, self.device, math.prod(shape), own.nbytes)
            wholes.append(lazy(source, shape))
        self._layers.append(layer)
        return wholes

    def gathered(self, layer: int, name: str) -> Tensor:
        while self._gathered != layer:
            self._take_turn(layer)
        return self._layers[layer]._parameters[name]

    def serve(self) -> None:
        """Take part in the others' gathers, until every rank has come here."""
        while self._take_turn(_IDLE):
            pass
        self._release()

    def _take_turn(self, wanted: int) -> bool:
        if self._mesh.size() > 1:
            votes = torch.tensor(wanted, device=self.device)
            together(distributed.all_reduce, votes, distributed.ReduceOp.MAX)
            wanted = int(votes)
        if wanted not in (_IDLE, self._gathered):
            self._release()
            with torch.inference_mode(False), torch.no_grad():
                together(self._layers[wanted].unshard)
            self._gathered = wanted
        return wanted != _IDLE

    def _release(self) -> None:
        if self._gathered != _IDLE:
            self._layers[self._gathered].reshard()
        self._gathered = _IDLE


@frozen(eq=False)
class Sharded(Source):
    shards: Shards
    place: tuple[int, str]
    dtype: torch.dtype
    device: torch.device
    count: int
    nbytes: int

    def read(self, start: int, stop: int) -> Tensor:
        return self.shards.gathered(*self.place).detach().view(self.dtype).view(-1)[start:stop]


@contextmanager
def sharing(team: Team, device: str, enabled: bool) -> Iterator[tuple[Team, Shards | None]]:
    """The team that it gives serves the others' gathers before each of its own exchanges."""
    if not enabled:
        yield team, None
        return
    if team.size == 1:  # FSDP2 needs a process group all the same
        store = cast(Any, distributed).HashStore()
        distributed.init_process_group(BACKENDS[device], store=store, rank=0, world_size=1)
    try:
        shards = Shards(device)
        yield evolve(team, before_exchange=shards.serve), shards
        shards.serve()
    finally:
        if team.size == 1:
            distributed.destroy_process_group()


def _as_floats(tensor: Tensor) -> Tensor:
    """Bytes go two to a BF16 value, as bitsandbytes hands them to FSDP. They are only copied."""
    return tensor if tensor.is_floating_point() else tensor.view(torch.bfloat16)
