"""Let Triton's interpreter type-check each operation once.

Triton's semantic layer lowers an operation, such as `a + b`, to calls of a builder: casts,
broadcasts and the arithmetic. Which calls it makes follows from the operands' types alone, or the
compiler could not use it. The interpreter has it work them out again at every execution, which
takes most of its time. Here the calls are recorded, and later made on the new operands.
Triton 3.6 makes a new semantic layer for each operation, so there this changes nothing.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from attrs import define, field

from harness.kernels.patching import replaced

# None of these reads the program's id, or any other state but its operands and their memory.
_OPERATIONS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "minus", "and_", "or_"),
    *("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal"),
    *("where", "cast", "expand_dims", "permute", "dot", "arange", "full", "load", "store"),
)
_PLAIN = (bool, int, float, str, type(None))
_Call = tuple[Callable[..., Any], list[Any], list[tuple[int, int]]]
"""A builder's method, its arguments, and for each that varies: its place, and its value's slot."""


def remember_lowerings(semantic: Any, language: Any) -> None:
    builder, lowerings = semantic.builder, dict[Hashable, _Lowering]()

    def signature(value: Any) -> Hashable:
        """Raises `LookupError` for an operand, such as a block pointer, that may hide a tensor."""
        if type(value) is language.tensor:
            return value.type.name
        if isinstance(value, _PLAIN):
            return (repr(value),)  # 1, 1.0 and True are equal as keys, and so are 0.0 and -0.0
        if isinstance(value, language.constexpr):
            return "constexpr", signature(value.value)
        if isinstance(value, language.dtype):
            return "type", value.name
        if isinstance(value, list | tuple) and all(isinstance(one, _PLAIN) for one in value):
            return (repr(value),)
        raise LookupError

    def run(name: str, operation: Callable[..., Any], *given: Any, **named: Any) -> Any:
        values = (*given, *named.values())
        try:
            key = name, *named, *map(signature, values)
        except LookupError:
            return operation(*given, **named)
        if semantic.builder is not builder:  # a part of the operation that is being recorded
            return operation(*given, **named)
        if lowering := lowerings.get(key):
            return lowering.replay([x.handle for x in values if type(x) is language.tensor])
        lowering = _Lowering(builder)
        own = [lowering.operand(x) if type(x) is language.tensor else x for x in values]
        with replaced(semantic, builder=lowering):
            keywords = dict(zip(named, own[len(given) :], strict=True))
            lowering.result = operation(*own[: len(given)], **keywords)
        lowerings[key] = lowering
        return copy.copy(lowering.result)

    for name in _OPERATIONS:
        setattr(semantic, name, partial(run, name, getattr(semantic, name)))


@define(slots=False)
class _Lowering:
    """It stands in for the builder while an operation is recorded."""

    _builder: Any
    result: Any = None
    _calls: list[_Call] = field(factory=list)
    _slots: dict[int, int] = field(factory=dict)
    """By the id of each value that follows from the operands."""
    _values: list[Any] = field(factory=list)

    def operand(self, tensor: Any) -> Any:
        """With a handle of its own, or `x * x` would be recorded for every `x * y`."""
        own = copy.copy(tensor)
        own.handle = self._keep(copy.copy(tensor.handle))
        return own

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._builder, name)
        return partial(self._record, member) if callable(member) else member

    def replay(self, values: list[Any]) -> Any:
        for method, constants, varying in self._calls:
            arguments = constants.copy()
            for place, slot in varying:
                arguments[place] = values[slot]
            values.append(method(*arguments))
        result = object.__new__(type(self.result))
        vars(result).update(vars(self.result))
        if id(result.handle) in self._slots:  # or it is a constant, or there is none
            result.handle = values[self._slots[id(result.handle)]]
        return result

    def _record(self, method: Callable[..., Any], *arguments: Any) -> Any:
        value = method(*arguments)
        if varying := self._varying(arguments):
            self._calls.append((method, list(arguments), varying))
            self._keep(value)
        return value

    def _varying(self, arguments: Sequence[Any]) -> list[tuple[int, int]]:
        slots = (self._slots.get(id(argument)) for argument in arguments)
        return [(place, slot) for place, slot in enumerate(slots) if slot is not None]

    def _keep(self, value: Any) -> Any:
        if value is not None:  # a store gives none, and None is also a constant
            self._slots[id(value)] = len(self._values)
        self._values.append(value)
        return value
