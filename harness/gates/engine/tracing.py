"""Fingerprint every module's output and its gradient, to find where two runs first part."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from blake3 import blake3
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from harness.identity.weights import tensor_bytes

Trace = list[tuple[str, str]]
"""What was computed, and its BLAKE3, in order."""


@contextmanager
def traced_modules() -> Iterator[Trace]:
    trace: Trace = []
    names: dict[nn.Module, str] = {}

    def note(what: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            trace.append((what, blake3(tensor_bytes(tensor)).hexdigest()))

    def learn_names(module: nn.Module, _: Any) -> None:
        if module not in names:
            for name, child in module.named_modules():
                names.setdefault(child, name or type(module).__name__)

    def note_output(module: nn.Module, _: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor):
            note(f"the output of {names[module]}", output)
            if output.requires_grad:
                what = f"the gradient that arrives at {names[module]}"
                output.register_hook(lambda gradient: note(what, gradient))

    with register_module_forward_pre_hook(learn_names), register_module_forward_hook(note_output):
        yield trace


def first_parting(first: Trace, second: Trace) -> str | None:
    for one, other in zip_longest(first, second):
        if one != other:
            return (one or other)[0]
    return None
