"""Frozen tensors whose values are made at each use: dequantised, gathered, or read elsewhere.

A view of one is lazy too. So autograd saves no values for a backward, and makes them again there.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from harness.errors import HarnessError

_aten = torch.ops.aten


class Source(ABC):
    """The elements of a tensor, in row-major order."""

    dtype: torch.dtype
    device: torch.device
    count: int
    nbytes: int
    """What this process holds of them."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Tensor:
        """A vector, which may be valid only until the next read of any source."""

    def to(self, device: torch.device) -> "Source | None":
        """None if it cannot move, and a copy of its values must."""
        return None

    def join(self, parts: Sequence[Tensor], dim: int) -> Tensor | None:
        """`torch.cat` of tensors of which the first is its own, if that can stay lazy."""
        return None


class LazyTensor(Tensor):
    source: Source
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, source: Source, like: Tensor) -> "LazyTensor":
        """`like` has its shape, its type, and its place among the source's elements."""
        place: dict[str, Any] = {"strides": like.stride(), "storage_offset": like.storage_offset()}
        self = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=source.device, **place
        )
        self.source = source
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({type(self.source).__name__}, {list(self.shape)}, {self.dtype})"

    # With these two, `Module.to` swaps in the whole moved tensor, and not just its `data`.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [], (self.source, _layout(self))

    @staticmethod
    def __tensor_unflatten__(_: Any, context: Any, *__: Any) -> "LazyTensor":
        return LazyTensor(*context)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Below autograd, composite operators come whole. `to` and `reshape` are not always views.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if (result := _still_lazy(op, args, kwargs)) is not None:
            return result
        if op._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise HarnessError(
                f"the model writes to a weight (in {op}), and one that is quantised or sharded is "
                "frozen: leave out model.quantize and train.shard_base"
            )
        if op is _aten.embedding.default:  # only the rows are widened, and not the whole table
            table = args[0].to(args[0].source.dtype)
            return op(dense(table), *args[1:], **kwargs).to(args[0].dtype)
        given: list[Tensor] = []
        tree_map_only(cls, given.append, (args, kwargs))
        read = dense if len(given) == 1 and not op.is_view else lambda each: dense(each).clone()
        args, kwargs = tree_map_only(cls, read, (args, kwargs))
        return op(*args, **kwargs)


def lazy(source: Source, shape: Sequence[int]) -> Tensor:
    return LazyTensor(source, torch.empty(tuple(shape), dtype=source.dtype, device="meta"))


def source_of(tensor: object) -> Source | None:
    return tensor.source if isinstance(tensor, LazyTensor) else None


def dense(tensor: Tensor) -> Tensor:
    """A plain tensor, to use at once. Of a view, only the part that it spans is made."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    shape, strides, start = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    values = tensor.source.read(start, start + last + 1 if tensor.numel() else start)
    return values.to(tensor.dtype).as_strided(shape, strides)


def held_bytes(tensor: Tensor) -> int:
    return (source_of(tensor) or tensor).nbytes


def _still_lazy(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if op in (_aten.cat.default, _aten.stack.default) and (source := source_of(first[0])):
        dim = args[1] if len(args) > 1 else 0
        parts = [part.unsqueeze(dim) for part in first] if op is _aten.stack.default else first
        return source.join(parts, dim % parts[0].ndim)
    if not isinstance(first, LazyTensor):
        return None
    if op is _aten._to_copy.default:
        dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
        source = first.source if device == first.device else first.source.to(device)
        is_exact = torch.promote_types(first.source.dtype, dtype) == dtype
        return LazyTensor(source, _layout(first, dtype)) if source and is_exact else None
    if not op.is_view or op is _aten.view.dtype:
        return None
    with torch.inference_mode(first.is_inference()):  # a view shares its base's version counter
        views = op(_layout(first), *args[1:], **kwargs)
        return tree_map_only(Tensor, lambda view: LazyTensor(first.source, view), views)


def _layout(tensor: LazyTensor, dtype: torch.dtype | None = None) -> Tensor:
    whole = torch.empty(tensor.source.count, dtype=dtype or tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
