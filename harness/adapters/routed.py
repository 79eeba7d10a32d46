"""LoRA on routed experts, whose weights transformers keeps as stacks of one matrix an expert."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from attrs import evolve, frozen
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn

from harness.adapters.kinds import kind_of, why_weight_unfit
from harness.adapters.layers import DeltaLayer
from harness.adapters.refusal import Reasons
from harness.adapters.settings import Settings
from harness.errors import UsageError
from harness.kernels import experts
from harness.kernels.ops.delta import Factors, full_fp32


def with_bare_names_read(model: nn.Module, settings: Settings, reasons: Reasons) -> Settings:
    """In some architectures PEFT takes a bare `down_proj` to mean the routed experts' too."""
    entries = settings.target_modules
    if not isinstance(entries, list) or not any(map(experts.is_experts, model.modules())):
        return settings
    # PEFT 0.21 would convert `shared_expert.down_proj` as well, which can only mean that layer.
    bare = [entry for entry in entries if entry.split(".")[-2:-1] in ([], ["experts"])]
    config: Any = LoraConfig(target_modules=bare)
    config.r, config.lora_alpha = settings.r, settings.lora_alpha
    try:
        convert_peft_config_for_transformers(config, model, None)
    except ValueError as error:
        reasons.add("PEFT cannot read these targets on a mixture of experts", str(error))
        reasons.raise_if_any()
    linear = [f".{name}" for name, module in model.named_modules() if kind_of(module)]
    converted = set(bare) - set(config.target_modules)
    gone = {entry for entry in converted if not any(n.endswith(f".{entry}") for n in linear)}
    return evolve(
        settings,
        target_modules=[entry for entry in entries if entry not in gone],
        target_parameters=sorted({*settings.target_parameters, *(config.target_parameters or ())}),
        rank_pattern=settings.rank_pattern | config.rank_pattern,
        alpha_pattern=settings.alpha_pattern | config.alpha_pattern,
    )


def why_stack_unfit(module: nn.Module, parameter: str) -> tuple[str, str] | None:
    """The reason that this parameter cannot take a delta, and its cause."""
    if not experts.is_experts(module) or parameter not in experts.stack_names(module):
        return (
            "target_parameters name tensors that are no stack of routed experts",
            "Other bare parameters, such as a router's weight, are used in ways that harness does "
            "not know. PEFT adds the router for the targets `gate` and `all-linear`.",
        )
    if unfit := why_weight_unfit(module, getattr(module, parameter)):
        return unfit
    try:
        experts.activation_of(module)
    except UsageError as error:
        return "target_parameters name experts that harness cannot compute", f"{error}."
    if "forward" in vars(module):
        return "adapted experts have a forward of their own", "Load the base without patching it."
    return None


def by_expert(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """PEFT's A has the rows of one expert together, and its B the columns of one rank."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


@frozen(eq=False)
class StackOf:
    """One parameter of a layer of experts, in the place of a delta layer's base."""

    layer: nn.Module
    name: str

    @property
    def weight(self) -> Tensor:
        return getattr(self.layer, self.name)


class DeltaStack(DeltaLayer):
    """`a` is (experts, rank, in) and `b` is (experts, out, rank). `RoutedDeltas` calls it."""

    def _require_fit(self, base: Any, a: Tensor | None, b: Tensor | None, arithmetic: str) -> None:
        """The plan has checked the shapes, and nothing else makes one."""

    def forward(self) -> experts.Stack:
        self.calls += 1
        weight, factors = self.base.weight, self._factors()
        if self.arithmetic == "native":
            return experts.Stack(weight, factors, native=True)
        return experts.Stack(weight if factors is None else self._as_served(weight, factors))

    def _as_served(self, weight: Tensor, factors: Factors) -> Tensor:
        """Merged or not, PEFT multiplies by a sum that is rounded to BF16."""

        def merge() -> list[Tensor]:
            delta = torch.einsum("ore,eri->eoi", _as_stored(factors.b), factors.a) * factors.scale
            return [weight + delta.to(weight.dtype)]

        if self.arithmetic == "merged":
            return self._derive(factors, merge)[0]
        with full_fp32(weight.device):
            if len(weight) == 1:
                return merge()[0]
            b = _as_stored(factors.b).to(weight.dtype).permute(2, 0, 1)
            return torch.baddbmm(weight, b, factors.a.to(weight.dtype), alpha=factors.scale)


def _as_stored(b: Tensor) -> Tensor:
    """(out, rank, experts), for the strides may choose the kernel, and with it the bits."""
    return b.permute(1, 2, 0).contiguous()


class RoutedDeltas(nn.ModuleDict):
    """The `DeltaStack`s of one layer of experts, by the name of their parameter."""

    def run(
        self, layer: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        stacks: Mapping[str, experts.Stack] = {name: delta() for name, delta in self.items()}
        if any(stack.native for stack in stacks.values()):
            return experts.forward(layer, hidden_states, top_k_index, top_k_weights, stacks)
        # The model's own code, as under PEFT, on a stand-in so that the base is never changed.
        stand_in = copy.copy(layer)
        vars(stand_in).update({name: stack.weight for name, stack in stacks.items()})
        return type(layer).forward(stand_in, hidden_states, top_k_index, top_k_weights)
