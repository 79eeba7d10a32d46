"""Replay a model as CUDA graphs, one for each shape of input, under the guard."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from harness.adapters.installed import InstalledAdapter
from harness.errors import UsageError
from harness.kernels.capturing import capturing, require_same_bits


class _GuardedGraph(torch.cuda.CUDAGraph):
    """Of a model that has its adapter already, and so no bar to an install elsewhere."""


_Capture = tuple[_GuardedGraph, list[Tensor], Any]
"""A graph, and the tensors that it reads and writes."""


class Graphs:
    """`function` takes CUDA tensors, calls the adapted model, and never waits for the GPU."""

    def __init__(self, installed: InstalledAdapter, function: Callable[..., Any]) -> None:
        self._installed, self._guard, self._function = installed, installed.guard, function
        self._captures: dict[object, _Capture] = {}
        self._pool: Any = None
        self.replays = 0
        self._guard.on_change(self._drop)

    def __len__(self) -> int:
        return len(self._captures)

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Any:
        if not all(tensor.is_cuda for tensor in inputs):
            raise UsageError("CUDA graphs need a GPU, and their inputs on it")
        self._guard.check()
        key = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._captures:
            self._captures[key] = self._capture([tensor.clone() for tensor in inputs])
        graph, statics, output = self._captures[key]
        for static, tensor in zip(statics, inputs, strict=True):
            static.copy_(tensor)
        graph.replay()
        self.replays += 1
        self._installed.graph_replays += 1
        # The graphs share their memory, so the next replay may write over this output.
        return tree_map_only(Tensor, Tensor.clone, output)

    def close(self) -> None:
        """Free the graphs, which the guard would otherwise keep for as long as the model."""
        self._drop()
        self._guard.forget(self._drop)

    def _capture(self, inputs: list[Tensor]) -> _Capture:
        # This also compiles kernels and packs factors, which a graph must not do.
        eager = self._function(*inputs)
        graph = _GuardedGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with capturing(graph, self._pool):
            output = self._function(*inputs)
        graph.replay()
        require_same_bits(output, eager)
        return graph, inputs, output

    def _drop(self) -> None:
        self._captures.clear()
        self._pool = None


def may_be_captured(model: nn.Module) -> bool:
    """A graph or a compiled forward would go on replaying the base, without the delta."""
    if any(hasattr(m, "_orig_mod") or m._compiled_call_impl for m in model.modules()):
        return True
    if any(hasattr(vars(m).get("forward"), "_torchdynamo_orig_callable") for m in model.modules()):
        return True
    if not any(tensor.is_cuda for tensor in model.parameters()):
        return False
    # A graph does not say whose kernels it holds, so any live one may be this model's.
    gc.collect()
    kinds = set(map(type, gc.get_objects())) - {_GuardedGraph}
    return any(issubclass(kind, torch.cuda.CUDAGraph) for kind in kinds)
