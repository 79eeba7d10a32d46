"""Run real Triton kernels on a CPU, through Triton's interpreter. It is right in FP32 only."""

import ast
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch

from harness.errors import NotRun
from harness.kernels.launch.lowering import remember_lowerings

ENVIRONMENT = {"TRITON_INTERPRET": "1"}
"""A process that interprets must start with this: Triton reads it as it is imported."""


@functools.cache
def prepare_interpreter() -> None:
    """Close the gaps between the interpreter and the compiler that fla's kernels fall into."""
    from triton import knobs

    if not knobs.runtime.interpret:
        raise NotRun("on a CPU, Triton kernels run only in a process with TRITON_INTERPRET=1")
    interpreter: Any = import_module("triton.runtime.interpreter")
    _make_loop_counters_tensors(interpreter)
    _make_masks_boolean(interpreter)
    _patch_language_once_a_launch(interpreter)
    remember_lowerings(interpreter.interpreter_semantic, interpreter.tl)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # Kernels compute on masked-out lanes, where an overflow is harmless and a GPU is silent.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module=interpreter.__name__)
    # fla before 0.6 enters the device of its inputs, which torch has no context for on a CPU.
    if not hasattr(torch.cpu, "device"):
        vars(torch.cpu)["device"] = lambda _index: contextlib.nullcontext()


def _by_name(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Remember what it gives for each of Triton's types, not all of which can be hashed."""
    known: dict[str, Any] = {}

    def remembered(kind: Any) -> Any:
        if kind.name not in known:
            known[kind.name] = function(kind)
        return known[kind.name]

    return remembered


def _make_loop_counters_tensors(interpreter: Any) -> None:
    """Compiled, `range` yields int32 scalars, and kernels call `.to` on them."""

    def scalar_range(*bounds: Any) -> Iterator[Any]:
        return map(interpreter.interpreter_semantic.to_tensor, range(*bounds))

    def visit_for(transformer: ast.NodeTransformer, node: ast.For) -> ast.For:
        transformer.generic_visit(node)
        match node.iter:
            case ast.Call(func=ast.Name(id="range") as function):
                function.id = "_scalar_range"
        return node

    # The interpreter copies its own globals into each kernel's.
    interpreter._scalar_range = scalar_range
    interpreter.ASTTransformer.visit_For = visit_for


def _make_masks_boolean(interpreter: Any) -> None:
    """A mask may arrive as integers, or from a block pointer as a bare array."""
    builder = interpreter.InterpreterBuilder
    load, store = builder.create_masked_load, builder.create_masked_store

    def boolean(mask: Any) -> Any:
        array = mask.data if isinstance(mask, interpreter.TensorHandle) else mask
        return interpreter.TensorHandle(array.astype(bool, copy=False), interpreter.tl.int1)

    def load_masked(self: Any, pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        return load(self, pointers, boolean(mask), *rest, **named)

    def store_masked(self: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return store(self, pointers, value, boolean(mask), *rest)

    builder.create_masked_load, builder.create_masked_store = load_masked, store_masked


def _patch_language_once_a_launch(interpreter: Any) -> None:
    """Triton swaps its whole language again at every nested call, for a quarter of the time."""
    launch = interpreter.GridExecutor.__call__
    patched: set[str] = set()

    def launch_afresh(executor: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(executor, *args, **kwargs)

    def call_nested(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_nested
