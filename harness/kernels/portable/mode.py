"""Every operator passes through here, below autograd. One that is not listed stops the run."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from harness.errors import HarnessError
from harness.kernels.patching import replaced
from harness.kernels.portable.operators import OPERATORS
from harness.kernels.portable.updates import UPDATES

_COPY = """_local_scalar_dense _pin_memory _to_copy _unsafe_view cat clone constant_pad_nd copy
    embedding empty empty_like empty_strided eye fill flip full full_like gather index index_fill
    index_select is_pinned lift_fresh masked_fill new_empty new_empty_strided new_full new_ones
    new_zeros ones ones_like record_stream repeat resize scalar_tensor select_backward set
    slice_backward stack tril triu where zero zeros zeros_like"""
_COMPARE = "all any argmax eq equal ge gt isinf isnan le lt ne nonzero"
_EXACT = frozenset(f"{_COPY} {_COMPARE} abs neg promote_types round".split())
"""They move, compare or convert values, which leaves a processor no choice."""
_WHOLE = """add amax arange bitwise_and bitwise_not bitwise_or clamp cumsum floor_divide logical_not
    max min mul remainder rsub sub sum"""
_ON_INTEGERS = frozenset(_WHOLE.split())
_ROUNDED_ONCE = ("add", "sub", "mul")
_FOR_ANY_TYPE = (*_ROUNDED_ONCE, "rsub", "div", "sort", "topk")
_FOR_ANY_WIDTH = (*_FOR_ANY_TYPE, "sum", "amax", "cos")
"""The others are only as accurate as FP32, or only exact for it."""
_NARROW = (torch.bfloat16, torch.float16)
_P = ParamSpec("_P")
_R = TypeVar("_R")


class NotPortable(HarnessError):
    """The model needs an operator whose bits may depend on the processor."""


class _Portable(TorchDispatchMode):
    def __init__(self, native_float64: bool) -> None:
        super().__init__()
        self.native_float64 = native_float64

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or each operator would pay for a wrapper that keeps torch.compile out

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, in_place, is_exact = _describe(op)
        if is_exact:
            return op(*args, **kwargs or {})
        kwargs = kwargs or {}
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        types = {tensor.dtype for tensor in tensors}
        if any(dtype.is_complex for dtype in types):
            _refuse(op, " on complex numbers")
        if name in _ROUNDED_ONCE and len(args) == 2 and not kwargs and types.isdisjoint(_NARROW):
            return op(*args)
        is_reference = self.native_float64 and torch.float64 in types
        if is_reference or _is_harmless(name, args, kwargs, tensors):
            return op(*args, **kwargs)
        if op is torch.ops.aten.addmm.default and not kwargs:
            # `linear` chooses by strides between this and two operators, so it rounds as they do.
            with self:
                return args[1].mm(args[2]) + args[0]
        if update := UPDATES.get(op.overloadpacket.__name__):
            result = update(*args, **kwargs)
        elif name not in OPERATORS or "out" in kwargs:
            _refuse(op)
        elif torch.float64 in types and name not in _FOR_ANY_WIDTH:
            _refuse(op, " in float64")
        elif name not in _FOR_ANY_TYPE and not any(dtype.is_floating_point for dtype in types):
            _refuse(op, " on integers")
        else:
            result = _in_fp32(OPERATORS[name], args, kwargs, tensors)
            result = args[0].copy_(result) if in_place and result is not NotImplemented else result
        return _refuse(op, " with these arguments") if result is NotImplemented else result


@contextmanager
def portable_arithmetic(*, enabled: bool = True, native_float64: bool = False) -> Iterator[None]:
    """With `native_float64`, a gate's references in that type run as they would outside."""
    if not enabled or is_portable():
        yield
        return
    _require_subnormals()
    with _Portable(native_float64), replaced(torch.nn.Dropout, forward=_dropout):
        yield


def is_portable() -> bool:
    return any(isinstance(mode, _Portable) for mode in _get_current_dispatch_mode_stack())


def as_one_operator(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a kernel written in this package's own terms, whose steps then cost no dispatch.

    Nothing checks them as they run, so the tests do. It must not read `ctx.saved_tensors`, which
    may recompute a part of the model.
    """

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return run


@functools.cache
def _describe(op: Any) -> tuple[str, bool, bool]:
    name = op.overloadpacket.__name__
    # Ranks only send each other their terms.
    if op.namespace == "profiler" or (op.namespace == "c10d" and "reduce" not in name):
        return name, False, True
    if op.namespace != "aten" or op._overloadname == "decimals":
        _refuse(op)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return name.removesuffix("_"), name.endswith("_"), is_view or name.removesuffix("_") in _EXACT


def _is_harmless(name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    if tensors and tensors[0].is_meta:
        return True
    if name == "randint":
        return torch.device(kwargs.get("device") or "cpu").type == "cpu"
    has_floats = any(isinstance(arg, float) for arg in args)
    if name not in _ON_INTEGERS or has_floats or any(x.is_floating_point() for x in tensors):
        return False
    if not (wanted := kwargs.get("dtype") or torch.int8).is_floating_point:
        return True
    # A range of whole numbers is exact in any type that holds them.
    return name == "arange" and max(map(abs, args)) * torch.finfo(wanted).eps <= 2


def _in_fp32(operator: Callable[..., Any], args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """BF16 is widened and the result rounded once, where devices differ in what they round."""
    options = dict(kwargs)
    wanted = options.pop("dtype", None)
    if wanted is None and all(tensor.dtype not in _NARROW for tensor in tensors):
        return operator(*args, **options)
    # As torch promotes: a tensor without axes has no say beside one that has some.
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    types = [tensor.dtype for tensor in floats if tensor.ndim] or [t.dtype for t in floats]
    wanted = wanted or functools.reduce(torch.promote_types, types)
    if not wanted.is_floating_point or (wanted == torch.float64 and wanted not in types):
        return NotImplemented
    wide = (arg.float() if getattr(arg, "dtype", None) in _NARROW else arg for arg in args)
    result = operator(*wide, **options)
    if isinstance(result, tuple):
        return result[0].to(wanted), *result[1:]
    return result if result is NotImplemented else result.to(wanted)


def _dropout(layer: torch.nn.Dropout, x: Tensor) -> Tensor:
    """torch's own takes other operators on a GPU than on a CPU."""
    if not (layer.training and layer.p):
        return x
    return x * torch.empty_like(x).bernoulli_(1 - layer.p).div_(1 - layer.p or 1)


def _refuse(op: Any, form: str = "") -> NoReturn:
    raise NotPortable(
        f"runtime.portable has no {op}{form}, whose bits may depend on the processor: "
        "this model needs runtime.portable: false"
    )


def _require_subnormals() -> None:
    """Enough of them that every thread gets some."""
    least_normal = torch.full((torch.get_num_threads() << 16,), torch.finfo(torch.float32).tiny)
    if not (least_normal * 0.5 * 2.0).all():
        raise NotPortable(
            "this process flushes subnormal numbers to zero, as after torch.set_flush_denormal or "
            "loading a library built with -ffast-math, so its bits would not be portable"
        )
