"""Does a function give the same bits again, here and in a fresh process?"""

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from attrs import frozen
from blake3 import blake3
from joblib.externals.loky.process_executor import BrokenProcessPool
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from harness.errors import NotRun, UsageError
from harness.gates.engine.execution import Function, Inputs, Workload, run_function
from harness.gates.engine.report import Figure, Report, fault
from harness.gates.engine.workers import fresh_processes, other_hash_seeds
from harness.identity.weights import tensor_bytes

REPEATS = 3
FRESH = "a fresh process"
_SAME_WIDTH_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BACKEND_FLAGS = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.conv.fp32_precision",
)
Trace = list[tuple[str, str]]
"""What was computed, and its BLAKE3, in order."""


@frozen
class Observation:
    """All that one run gave, on the CPU."""

    tensors: dict[str, Tensor]
    trace: Trace


def check_repeat(
    function: Function, inputs: Inputs, *, backward: bool = True, outputs: Sequence[str] = ()
) -> Report:
    """Run four times here and once in a fresh process; raise `GateFailed` unless all bits agree.

    The fresh process gets torch's numeric settings as they are here, and another PYTHONHASHSEED.
    Nothing is seeded: a function that draws random numbers must seed itself.
    """
    if not isinstance(inputs, Mapping):
        raise UsageError("inputs must map argument names to tensors")
    work = Workload(function, inputs, tuple(outputs), backward)
    first, figures = repeat_in_process(work)
    with fresh_processes(1, other_hash_seeds()[0]) as pool:
        task = pool.submit(_observe_with, _settings(), work)
        try:
            fresh = task.result()
        except (pickle.PicklingError, BrokenProcessPool) as error:
            cause = str(error.__cause__ or error).strip("\n\"' ").splitlines()[-1]
            raise NotRun(f"the function could not run in a fresh process: {cause}") from error
    return Report([*figures, *compare_bits(first, fresh, FRESH)]).required()


def repeat_in_process(work: Workload) -> tuple[Observation, list[Figure]]:
    first = observe(work)
    figures = list(emptiness(first))
    for number in range(1, REPEATS + 1):
        figures += compare_bits(first, observe(work), f"repeat {number}")
    return first, figures


def observe(work: Workload) -> Observation:
    with _traced_modules() as trace:
        tensors = run_function(work)
    # Copied, since a function may hand back one buffer that it writes over at every call.
    copies = {name: x.to("cpu", copy=True) for name, x in tensors.items() if x is not None}
    return Observation(copies, trace)


def compare_bits(first: Observation, second: Observation, run: str) -> Iterator[Figure]:
    # Order alone is no difference: Gemma 3 makes its rotary tables in the order of a set.
    ours, theirs = Counter(first.trace), Counter(second.trace)
    if parted := [step for step in first.trace + second.trace if ours[step] != theirs[step]]:
        yield fault("modules", f"in {run}, the runs first part at {parted[0][0]}")
    for name in first.tensors | second.tensors:
        one, other = first.tensors.get(name), second.tensors.get(name)
        if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
            yield fault(name, f"in {run} it is missing, or has another shape or type")
        else:
            yield bit_difference(name, one, other, run)


def bit_difference(name: str, one: Tensor, other: Tensor, run: str) -> Figure:
    """By bytes, so that -0.0 is not 0.0."""
    integer = _SAME_WIDTH_INTEGER[one.element_size()]
    bits, other_bits = (x.flatten().contiguous().view(integer) for x in (one, other))
    if torch.equal(bits, other_bits):
        return Figure(name, "differing elements", 0, 0, detail=run)
    differs = bits != other_bits
    steps = [_ordinal(x[differs], one.is_floating_point()) for x in (bits, other_bits)]
    same_sign = (steps[0] < 0) == (steps[1] < 0)
    # Across zero, the distance between two float64 values may not fit an integer.
    gaps = torch.where(
        same_sign, (steps[0] - steps[1]).double(), steps[0].double() - steps[1].double()
    )
    detail = f"of {one.numel()}, by up to {gaps.abs().max():.0f} ULP, in {run}"
    return Figure(name, "differing elements", int(differs.sum()), 0, detail=detail)


def _ordinal(bits: Tensor, is_float: bool) -> Tensor:
    """Neighbouring floats get neighbouring integers."""
    magnitude = (bits & torch.iinfo(bits.dtype).max).long()
    return torch.where(bits < 0, -magnitude, magnitude) if is_float else bits.long()


def emptiness(run: Observation) -> Iterator[Figure]:
    for name, tensor in run.tensors.items():
        if tensor.isnan().any():
            yield fault(name, "it holds NaN, which repeats without meaning anything")
    if not any(tensor.any() for tensor in run.tensors.values()):
        yield fault("outputs", "there are none, or all are zero")


def _settings() -> tuple[int, int, torch.dtype, list[Any]]:
    flags = [attrgetter(name)(torch.backends) for name in _BACKEND_FLAGS]
    mode = torch.get_deterministic_debug_mode()
    return torch.get_num_threads(), mode, torch.get_default_dtype(), flags


def _observe_with(settings: tuple[int, int, torch.dtype, list[Any]], work: Workload) -> Observation:
    threads, mode, dtype, flags = settings
    torch.set_num_threads(threads)
    torch.set_deterministic_debug_mode(mode)
    torch.set_default_dtype(dtype)
    for path, value in zip(_BACKEND_FLAGS, flags, strict=True):
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(torch.backends), name, value)
    return observe(work)


@contextmanager
def _traced_modules() -> Iterator[Trace]:
    """Fingerprint every module's output and its gradient, to find where two runs first part."""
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
