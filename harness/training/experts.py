"""PEFT's factors on routed experts, kept apart from the weights.

Left alone, PEFT rounds `W + delta` to BF16 at each call, and takes a gradient of the whole stack.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from harness.kernels import experts
from harness.kernels.ops.delta import Factors


def routed_layers(model: nn.Module) -> dict[str, Any]:
    """PEFT's outermost wrapper of each adapted layer of experts, which is what the model calls."""
    return {
        name: module
        for name, module in model.named_modules()
        if wrappers_of(module) and not name.endswith(".base_layer")
    }


def wrappers_of(layer: Any) -> dict[str, Any]:
    """PEFT nests one wrapper for each adapted parameter. They are given by its name."""
    wrappers = {}
    while "parameter_name" in vars(layer):
        wrappers[layer.parameter_name], layer = layer, layer.base_layer
    return wrappers


def stacks_of(layer: Any) -> dict[str, experts.Stack]:
    """The factors are views of PEFT's own, so that gradients reach those."""
    stacks = {}
    for name, wrapper in wrappers_of(layer).items():
        (adapter,), count = wrapper.active_adapters, wrapper.num_experts
        # A has the rows of one expert together, and B the columns of one rank.
        a = wrapper.lora_A[adapter].weight.unflatten(0, (count, -1))
        b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
        factors = None if wrapper.disable_adapters else Factors(a, b, wrapper.scaling[adapter])
        stacks[name] = experts.Stack(wrapper.get_param(), factors)
    return stacks


def keep_unmerged(model: nn.Module) -> None:
    for layer in routed_layers(model).values():
        vars(layer)["forward"] = partial(_forward, layer)


def _forward(
    layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    base = layer.get_base_layer()
    return experts.forward(base, hidden_states, top_k_index, top_k_weights, stacks_of(layer))
