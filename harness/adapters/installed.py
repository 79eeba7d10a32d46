"""An adapter as it is installed: what to record of it, and the identity of each role."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from attrs import define, field

from harness.adapters.attach import DELTA
from harness.adapters.guard import Guard
from harness.adapters.layers import DeltaLayer
from harness.adapters.selection import is_under
from harness.adapters.sharding import from_every_rank
from harness.errors import HarnessError, UsageError
from harness.identity.adapter import Note
from harness.identity.canonical import digest_value
from harness.identity.roles import Provenance
from harness.identity.weights import TensorEntry
from harness.models.heads import Heads

HEADS = "heads"


@define(eq=False)
class InstalledAdapter:
    digest: str
    """The adapter digest."""
    base_weights: str
    """The weights digest of the whole base, as it was loaded."""
    arithmetic: str
    details: dict[str, Any]
    """For a receipt: the key mapping, how the base was recognised, counts and the layout."""
    layers: dict[str, DeltaLayer]
    """By the name of the module. A stack of routed experts is `<its module>.<its parameter>`."""
    heads: Heads | None
    """Those of `heads.safetensors`."""
    note: Note
    guard: Guard
    towers: frozenset[str] = frozenset()
    """The modules that only an image or a sound passes through."""
    nf4: str | None = None
    """The digest of the base's quantised weights, if it has any."""
    graph_replays: int = field(default=0, init=False)
    """Of all its `Graphs` together."""

    @property
    def base_digests(self) -> dict[str, str]:
        return {"loaded": self.base_weights} | ({"nf4": self.nf4} if self.nf4 else {})

    @property
    def nbytes(self) -> int:
        """Of the delta layers, beyond the base."""
        return sum(layer.nbytes for layer in self.layers.values())

    @contextmanager
    def without_delta(self) -> Iterator[None]:
        """Run the base alone. Trained whole tensors and heads stay."""
        self._enable(False)
        try:
            yield
        finally:
            self._enable(True)

    @contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        """Run with every delta multiplied by this."""
        scales = {layer: layer.scale for layer in self.layers.values()}
        self._set_scales({layer: scale * factor for layer, scale in scales.items()})
        try:
            yield
        finally:
            self._set_scales(scales)

    def identities(
        self,
        roles: Mapping[str, Sequence[str]],
        *,
        base: Mapping[str, str],
        config: Mapping[str, Any],
        runtime: Mapping[str, Any],
        sources: Mapping[str, str],
    ) -> dict[str, str]:
        """Call it when scoring ends: it digests every tensor again, and raises if one changed.

        `roles` maps each role to the modules that are its own; one role with none gets the rest.
        """
        self._require_sound()
        entries = {
            name: entry
            for name, entry in self.guard.entries.items()
            if f"{DELTA}." in name or (self.heads and is_under(name, HEADS))
        }
        owned = {role: digest_value(own) for role, own in _by_role(entries, roles).items()}
        if self._is_sharded:
            shares = from_every_rank(owned)
            owned = {role: digest_value([share[role] for share in shares]) for role in owned}
            config = {**config, "layout": self.details["layout"]}
        base = {**base, **self.base_digests}
        provenance = Provenance(base, self.digest, config, runtime, sources, self.arithmetic)
        return {role: provenance.role_identity(role, tensors) for role, tensors in owned.items()}

    @property
    def _is_sharded(self) -> bool:
        return self.details["layout"]["ranks"] > 1

    def _enable(self, enabled: bool) -> None:
        for layer in self.layers.values():
            layer.enabled = enabled
        self.guard.drop_caches()

    def _set_scales(self, scales: Mapping[DeltaLayer, float]) -> None:
        with self.guard.own_change():
            for layer, scale in scales.items():
                layer.scale = scale

    def _require_sound(self) -> None:
        """Every rank hears of a fault on any one, so that none goes on to issue a score."""
        fault = None
        try:
            self.guard.verify()
            self._require_deltas_ran()
        except HarnessError as error:
            fault = error
        faults = from_every_rank(fault) if self._is_sharded else [fault]
        if first := next(filter(None, faults), None):
            raise first

    def _require_deltas_ran(self) -> None:
        if not all(layer.enabled for layer in self.layers.values()):
            raise HarnessError("the delta is switched off, so there is no adapted identity")
        layers = self.layers
        if not any(layer.calls for name, layer in layers.items() if name in self.towers):
            layers = {name: layer for name, layer in layers.items() if name not in self.towers}
        idle = [
            name
            for name, layer in layers.items()
            if not layer.calls and layer.b is not None and layer.b.any()
        ]
        if idle and any(layer.calls for layer in self.layers.values()):
            raise HarnessError(
                f"{len(idle)} adapted layers never ran, {idle[0]} among them, so the score would "
                "not be the whole adapter's; the model may read their weights without calling them"
            )


def _by_role(
    entries: Mapping[str, TensorEntry], roles: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, TensorEntry]]:
    owned = {
        role: {k: v for k, v in entries.items() if any(is_under(k, root) for root in roots)}
        for role, roots in roles.items()
    }
    if empty := [role for role, roots in roles.items() if roots and not owned[role]]:
        raise UsageError(f"the role {empty[0]} has no trained tensor in {list(roles[empty[0]])}")
    rest = {k: v for k, v in entries.items() if not any(k in own for own in owned.values())}
    remainder = [role for role, roots in roles.items() if not roots]
    if len(remainder) > 1 or (rest and not remainder):
        raise UsageError("one role, and only one, must list no modules: it owns all the rest")
    return owned | dict.fromkeys(remainder, rest)
