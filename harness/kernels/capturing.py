"""Capture a CUDA graph, and hold it to the bits of the same work without one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness.errors import HarnessError, UsageError
from harness.identity.weights import tensor_bytes


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any, remedy: str = "") -> Iterator[None]:
    try:
        # Another thread, such as the hash chain's, may be waiting for the GPU meanwhile.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error.__context__ or error).partition("\n")[0]
        message = f"this model cannot be captured as a CUDA graph: {cause}"
        raise UsageError(f"{message}; {remedy}" if remedy else message) from error


def require_same_bits(replayed: Any, eager: Any) -> None:
    """Each is a tensor, or any nesting of them."""
    if _bits(replayed) != _bits(eager):
        raise HarnessError("a CUDA graph of this model gives other bits than the model does")


def _bits(output: Any) -> list[bytes]:
    return [bytes(tensor_bytes(leaf)) for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
