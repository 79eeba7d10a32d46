"""Account for every tensor in the file, and for every tensor that the config calls for."""

from collections.abc import Iterator, Mapping

import torch
from attrs import define, field, frozen
from torch import Tensor, nn

from harness.adapters.kinds import computes_plain_product, factor_shapes, kind_of, why_unfit
from harness.adapters.naming import likely_cause
from harness.adapters.refusal import Reasons
from harness.adapters.routed import by_expert, why_stack_unfit
from harness.adapters.selection import Selection
from harness.adapters.settings import Settings
from harness.models.heads import PEFT_PREFIX

# FP32 holds every value of these exactly.
_EXACT_IN_FP32 = (torch.float32, torch.bfloat16, torch.float16)


@frozen(eq=False)
class Delta:
    a: Tensor
    b: Tensor
    scale: float
    b_bias: Tensor | None = None

    @property
    def is_zero(self) -> bool:
        has_bias = self.b_bias is not None and self.b_bias.any()
        return not (self.scale and ((self.a.any() and self.b.any()) or has_bias))


@define
class Plan:
    """What will be installed, by the module that gets it."""

    deltas: dict[nn.Module, Delta] = field(factory=dict)
    routed: dict[nn.Module, dict[str, Delta]] = field(factory=dict)
    """For a layer of experts, by the name of the stack."""
    whole: dict[nn.Module, dict[str, Tensor]] = field(factory=dict)
    copies_of_base: list[str] = field(factory=list)
    vouched_for: set[nn.Module] = field(factory=set)
    """The modules whose weight equals the adapter's copy of it."""
    fp32_outputs: set[nn.Module] = field(factory=set)

    @property
    def all_deltas(self) -> list[Delta]:
        stacks = (delta for own in self.routed.values() for delta in own.values())
        return [*self.deltas.values(), *stacks]


@define
class Ledger:
    """Hands out each of a file's tensors once, checked, in FP32."""

    left: dict[str, Tensor]
    reasons: Reasons
    missing: list[str] = field(factory=list)

    def take(self, keys: list[str], shape: tuple[int, ...]) -> Tensor | None:
        """`keys` are the spellings of one tensor."""
        present = [key for key in keys if key in self.left]
        if not present:
            self.missing.append(keys[0])
            return None
        tensor = self.left.pop(present[0])
        for key in present[1:]:
            if not torch.equal(self.left.pop(key), tensor):
                self.reasons.add("tensors are in the file twice, with different values", key)
        if faults := list(_faults(present[0], tensor, shape)):
            for fault in faults:
                self.reasons.add(*fault)
            return None
        return tensor.float()


def _faults(key: str, tensor: Tensor, shape: tuple[int, ...]) -> Iterator[tuple[str, str, str]]:
    if tensor.dtype not in _EXACT_IN_FP32:
        yield "tensors have a type other than FP32, BF16 or FP16", f"{key}: {tensor.dtype}", ""
    elif not tensor.isfinite().all():
        yield "tensors are not finite (NaN or infinity)", key, "Training probably diverged."
    if tensor.shape != shape:
        if tensor.numel() == 0 or tensor.ndim < len(shape) == 2:
            cause = "It was saved from ZeRO-3 or FSDP shards that were not gathered."
        else:
            cause = "The rank is not the config's, or the base has other sizes."
        found = f"{key}: {list(tensor.shape)}, expected {list(shape)}"
        yield "tensors have the wrong shape or rank", found, cause


def make_plan(
    modules: Mapping[str, nn.Module],
    selection: Selection,
    settings: Settings,
    tensors: Mapping[str, Tensor],
    reasons: Reasons,
) -> Plan:
    plan, ledger = Plan(), Ledger(dict(tensors), reasons)
    for name in selection.targets:
        if delta := _take_delta(name, modules[name], settings, ledger):
            plan.deltas[modules[name]] = delta
    for name, parameters in selection.parameters.items():
        if stacks := _take_stacks(name, modules[name], parameters, settings, ledger):
            plan.routed[modules[name]] = stacks
    for name in selection.whole:
        _take_whole(name, modules[name], selection, ledger, plan)
    strangers = [key for key in list(ledger.left) if not _explain(key, modules, ledger, plan)]
    if strangers:
        nearest, cause = likely_cause(strangers[0], modules)
        reason = f"{len(strangers)} of {len(tensors)} tensors match no module of this base"
        reasons.add(reason, f"in the file   {strangers[0]}", cause)
        reasons.add(reason, f"in the base   {nearest}", cause)
    # Under a wrong prefix everything is also missing, which would only bury the cause.
    if not strangers or len(strangers) < len(tensors):
        cause = "Its config and its tensors may be from different runs, or it was saved in part."
        for key in ledger.missing:
            reasons.add("tensors that the adapter declares are missing", key, cause)
    return plan


def _take_delta(name: str, module: nn.Module, settings: Settings, ledger: Ledger) -> Delta | None:
    is_embedding = kind_of(module) == "embedding"
    stem = f"{PEFT_PREFIX}{name}.lora_"
    endings = ["embedding_A", "embedding_B"] if is_embedding else ["A.weight", "B.weight"]
    endings += ["B.bias"] if settings.lora_bias and not is_embedding else []
    if unfit := why_unfit(module):
        held = getattr(getattr(module, "weight", None), "dtype", "no weight")
        ledger.reasons.add(unfit[0], f"{name} ({type(module).__name__}, {held})", unfit[1])
        for ending in endings:
            ledger.left.pop(stem + ending, None)
        return None
    a_shape, b_shape = factor_shapes(module, settings.rank(name))
    shapes = zip(endings, (a_shape, b_shape, b_shape[:-1]), strict=False)
    a, b, *bias = (ledger.take([stem + ending], shape) for ending, shape in shapes)
    return None if a is None or b is None else Delta(a, b, settings.scale(name), *bias)


def _take_stacks(
    name: str, module: nn.Module, parameters: list[str], settings: Settings, ledger: Ledger
) -> dict[str, Delta]:
    stacks = {}
    # A key does not name its parameter. PEFT nests a wrapper for each, with the last outermost.
    for depth, parameter in enumerate(reversed(parameters)):
        path, stem = f"{name}.{parameter}", PEFT_PREFIX + name + ".base_layer" * depth
        keys = [f"{stem}.lora_{factor}.weight" for factor in "AB"]
        if unfit := why_stack_unfit(module, parameter):
            ledger.reasons.add(unfit[0], f"{path} ({type(module).__name__})", unfit[1])
            for key in keys:
                ledger.left.pop(key, None)
            continue
        count, outputs, inputs = getattr(module, parameter).shape
        ranks = count * settings.rank(path)
        a, b = ledger.take(keys[:1], (ranks, inputs)), ledger.take(keys[1:], (outputs, ranks))
        if a is not None and b is not None:
            stacks[parameter] = Delta(*by_expert(a, b, count), settings.scale(path))
    return stacks


def _take_whole(
    name: str, module: nn.Module, selection: Selection, ledger: Ledger, plan: Plan
) -> None:
    if kind_of(module) not in (None, "embedding") and not computes_plain_product(module):
        ledger.reasons.add("trained layers compute something other than a plain product", name)
    for attribute in selection.whole[name]:
        own, keys = getattr(module, attribute), selection.spellings(name, attribute)
        counter = None if own.is_floating_point() else ledger.left.get(keys[0])
        if counter is not None and (counter.dtype, counter.shape) == (own.dtype, own.shape):
            tensor: Tensor | None = ledger.left.pop(keys[0])  # as a batch norm's count of batches
        else:
            tensor = ledger.take(keys, tuple(own.shape))
        if tensor is not None:
            plan.whole.setdefault(module, {})[attribute] = tensor
        # The untrained original never runs. A new head's is noise; an embedding's shows its base.
        for key in selection.originals(name, attribute):
            original = ledger.left.pop(key, None)
            if original is None or attribute != "weight" or module not in selection.embeddings:
                continue
            if _is_copy(original, own):
                plan.copies_of_base.append(key)
            else:
                reason = "the adapter's copy of the untrained embedding or head is not this base's"
                ledger.reasons.add(reason, key, _why_other(original, own))


def _explain(key: str, modules: Mapping[str, nn.Module], ledger: Ledger, plan: Plan) -> bool:
    """Deal with a tensor that nothing called for; False if it names nothing in the base."""
    if not key.startswith(PEFT_PREFIX):
        return False
    path = key.removeprefix(PEFT_PREFIX)
    if ".lora_" in path:
        if known := path.partition(".lora_")[0].removesuffix(".base_layer") in modules:
            is_dora = "lora_magnitude_vector" in path
            cause = "They are DoRA's." if is_dora else "The config is another run's, or was edited."
            ledger.reasons.add("tensors are not among those that the config declares", key, cause)
        return known
    name, _, attribute = path.replace(".base_layer.", ".").rpartition(".")
    own, tensor = getattr(modules.get(name), attribute, None), ledger.left[key]
    if not isinstance(own, Tensor):
        return False
    # PEFT saves an embedding along with its delta; unchanged, it is the base's own.
    if _is_copy(tensor, own):
        plan.copies_of_base.append(key)
        plan.vouched_for.update([modules[name]] * (attribute == "weight"))
    else:
        ledger.reasons.add(
            "undeclared tensors would overwrite base weights",
            key if tensor.shape == own.shape else f"{key}: {list(tensor.shape)}",
            "If they were trained, list their modules in modules_to_save. "
            * (tensor.shape == own.shape)
            + _why_other(tensor, own),
        )
    return True


def _is_copy(tensor: Tensor, own: Tensor) -> bool:
    """The trainer may have held the base in a wider type, or in FP16, which rounds small values."""
    if tensor.dtype not in _EXACT_IN_FP32 or own.is_meta:
        return False
    return torch.equal(tensor.to(own), own) or torch.equal(own.to(tensor), tensor)


def _why_other(tensor: Tensor, own: Tensor) -> str:
    is_as_wide = tensor.ndim == own.ndim > 0 and tensor.shape[1:] == own.shape[1:]
    if is_as_wide and len(tensor) != len(own):
        return (
            f"It was trained on a resized vocabulary, of {len(tensor):,} tokens for {len(own):,}, "
            "or on another base."
        )
    return "It may have been trained on another base."
