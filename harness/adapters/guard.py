"""Watch a model's tensors, and drop whatever was derived from them when one changes.

`check` reads identities, addresses and version counters, and runs before every forward pass.
It cannot see a write through `.data`, NumPy or a raw pointer, or one to a tensor made in
inference mode. `verify` digests every byte again, and sees those unless they were undone.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import Cache

from harness.adapters.attach import DELTA
from harness.adapters.layers import DeltaLayer, stamp_tensor
from harness.errors import HarnessError, first_few
from harness.identity.weights import TensorEntry
from harness.models.placement import describe_weights
from harness.models.precision import own_tensors

_BORN = "_harness_generation"
_LAYER_SETTINGS = ("scale", "arithmetic", "fused", "fp32_output", "adds_bias")

Slot = tuple[str, Mapping[str, Any], str]
"""A name for people, the dict that holds a value, and its key there."""


class ModelChanged(HarnessError):
    """A watched tensor is not what it was at install, so the identity no longer stands."""


class Guard:
    def __init__(self, roots: Mapping[str, nn.Module], known: Mapping[str, TensorEntry]) -> None:
        """`roots` are by name prefix. `known` spares digesting a tensor that just has been."""
        self.changed: list[str] = []
        self._roots = roots
        self._generation = 0
        self._listeners: list[Callable[[], object]] = []
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._look()
        tensors = dict(self._tensors())
        others = describe_weights({name: t for name, t in tensors.items() if name not in known})
        self.entries = {name: known.get(name) or others[name] for name in tensors}

    def on_change(self, drop: Callable[[], object]) -> None:
        """Call `drop` whenever a change is found: for a row cache, a KV cache, a graph."""
        drop()  # what it holds now may date from before the install
        self._listeners.append(drop)

    def forget(self, drop: Callable[[], object]) -> None:
        self._listeners.remove(drop)

    def check(self) -> None:
        changed = [
            name
            for (name, holder, key), value, stamp in self._seen
            if (stamp and stamp_tensor(value) != stamp) or holder.get(key) is not value
        ]
        if changed:
            self._drop(changed)

    def verify(self) -> None:
        """Raises ModelChanged unless every tensor still has the bytes that it had at install."""
        self.check()
        if not self.changed:
            now = describe_weights(dict(self._tensors()))
            names = sorted(now.keys() | self.entries.keys())
            if changed := [name for name in names if now.get(name) != self.entries.get(name)]:
                self._drop(changed)
        if self.changed:
            raise ModelChanged(
                f"{first_few(self.changed, 3)} changed after the adapter was installed, so "
                "no score is issued under its identity; load the base and install it again"
            )

    @contextmanager
    def own_change(self) -> Iterator[None]:
        """For a setting that is changed on purpose, and put back before any score is issued."""
        self.check()
        yield
        self._look()
        self.drop_caches()

    def before_forward(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.check()
        for cache in _caches_among(*args, *kwargs.values()):
            born = vars(cache).get(_BORN)
            if born != self._generation and (born is not None or cache.get_seq_length()):
                raise ModelChanged("this KV cache was filled under other weights: start a new one")

    def after_forward(self, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        parts = tuple(output.values()) if isinstance(output, Mapping) else output
        results = parts if isinstance(parts, tuple) else (parts,)
        for cache in _caches_among(*args, *kwargs.values(), *results):
            vars(cache)[_BORN] = self._generation
            self._caches.add(cache)

    def drop_caches(self) -> None:
        """Empty the KV caches that the model has filled, and refuse them from now on."""
        self._generation += 1
        for cache in self._caches:
            vars(cache)["layers"] = []
        self._caches.clear()
        for drop in self._listeners:
            drop()

    def _drop(self, changed: list[str]) -> None:
        self.changed = list(dict.fromkeys(self.changed + changed))
        for _, module in self._modules():
            if isinstance(module, DeltaLayer):
                module.drop_derived()
        self._look()
        self.drop_caches()

    def _look(self) -> None:
        values = [(slot, slot[1].get(slot[2])) for slot in self._slots()]
        self._seen: list[tuple[Slot, Any, Any]] = [
            (slot, value, isinstance(value, Tensor) and stamp_tensor(value))
            for slot, value in values
        ]

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        for prefix, root in self._roots.items():
            for name, module in root.named_modules(prefix=prefix):
                yield (f"{name}." if name else ""), module

    def _slots(self) -> Iterator[Slot]:
        for stem, module in self._modules():
            yield from ((stem + key, module._modules, key) for key in module._modules)
            yield from _tensor_slots(stem, module)
            if "forward" in vars(module):
                yield f"{stem}forward", vars(module), "forward"
            if isinstance(module, DeltaLayer):
                yield from ((stem + key, vars(module), key) for key in _LAYER_SETTINGS)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for stem, module in self._modules():
            for name, holder, key in _tensor_slots(stem, module):
                if holder.get(key) is not None:
                    yield name, holder[key]


def _tensor_slots(stem: str, module: nn.Module) -> Iterator[Slot]:
    """The base's state, and ours. Other transient buffers are caches, which may change."""
    if isinstance(module, DeltaLayer):
        yield from ((stem + key, module._buffers, key) for key in module._buffers)
    for key in {**module._parameters, **own_tensors(module)}:
        yield stem + key, module._parameters if key in module._parameters else module._buffers, key
        if key in vars(module):
            yield f"{stem}{DELTA}.{key}", vars(module), key


def _caches_among(*values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, Cache)]
