"""Put a checked plan into a model. Its modules, their hooks and its state dict stay the base's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import asdict
from torch import Tensor, nn

from harness.adapters.kinds import Substitution, has_own_forward, kind_of
from harness.adapters.layers import LAYER_FOR, DeltaLayer
from harness.adapters.plan import Delta, Plan
from harness.adapters.routed import DeltaStack, RoutedDeltas, StackOf
from harness.adapters.sharding import Split, sharded_forward
from harness.config import Arithmetic
from harness.errors import HarnessError
from harness.models.precision import compute_in_fp32

DELTA = "harness_delta"


def attach(
    model: nn.Module,
    plan: Plan,
    splits: Mapping[nn.Module, Split],
    arithmetic: Arithmetic,
    fused: bool,
) -> dict[str, DeltaLayer]:
    layers: dict[str, DeltaLayer] = {}
    native = arithmetic == "native"
    for name, module in list(model.named_modules()):
        whole, is_head = plan.whole.get(module, {}), native and module in plan.fp32_outputs
        is_linear = kind_of(module) not in (None, "embedding")
        for attribute, tensor in whole.items():
            _shadow(module, attribute, tensor, native)
        needs_fp32_sum = native and is_linear and (whole or is_head)
        if module in plan.routed:
            stacks = _adapt_experts(module, plan.routed[module], arithmetic)
            layers |= {f"{name}.{parameter}": stack for parameter, stack in stacks.items()}
        elif module in plan.deltas or module in splits or needs_fp32_sum:
            factors = asdict(plan.deltas[module], recurse=False) if module in plan.deltas else {}
            layers[name] = LAYER_FOR[kind_of(module)](
                module, **factors, arithmetic=arithmetic, fused=fused, fp32_output=is_head
            )
            _route_through(module, layers[name], splits.get(module))
        elif native and whole and not any(module.children()):
            compute_in_fp32(module, keep=is_head)
    return layers


def _adapt_experts(
    module: nn.Module, deltas: Mapping[str, Delta], arithmetic: Arithmetic
) -> dict[str, DeltaStack]:
    stacks = {
        name: DeltaStack(StackOf(module, name), own.a, own.b, own.scale, arithmetic=arithmetic)
        for name, own in deltas.items()
    }
    routed = RoutedDeltas(stacks).eval()
    module.add_module(DELTA, routed)
    vars(module)["forward"] = partial(routed.run, module)
    return stacks


def _shadow(module: nn.Module, attribute: str, tensor: Tensor, native: bool) -> None:
    """An instance attribute is found before a parameter of the same name, which so stays put."""
    own = getattr(module, attribute)
    # PEFT holds a trained whole tensor in the base's type.
    vars(module)[attribute] = tensor.to(own.device, tensor.dtype if native else own.dtype)


def _route_through(module: nn.Module, layer: DeltaLayer, split: Split | None) -> None:
    forward: Callable[..., Tensor] = layer.forward
    if split:
        # Partial sums are added up, so one rank alone may add the bias.
        layer.adds_bias = split.style != "row" or split.rank == 0
        forward = partial(sharded_forward, layer, split)
    if has_own_forward(module) and layer.arithmetic == "peft":
        forward = partial(_after_own_forward, layer, module.forward)
    elif has_own_forward(module):
        forward = partial(_inside_own_forward, module, module.forward, forward)
    module.add_module(DELTA, layer.eval())
    vars(module)["forward"] = forward


def _after_own_forward(layer: DeltaLayer, own: Callable[..., Tensor], x: Tensor) -> Tensor:
    layer.calls += 1
    return layer.add_as_peft(own(x), x)


def _inside_own_forward(
    module: nn.Module, own: Callable[..., Any], product: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    with Substitution(module, product) as substitution:
        result = own(*args, **kw)
    if not substitution.uses:
        raise HarnessError(f"a {type(module).__name__} ran without its delta")
    return result
