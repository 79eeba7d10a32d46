"""Name the arithmetic of an adapted model, with the base's own quantisation steps."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from harness.adapters.kinds import has_own_forward, kind_of
from harness.config import Arithmetic

_RULES = {
    "native": "adapted-native: round_bf16(x·Wᵀ + scale·(x·Aᵀ)·Bᵀ in FP32), FP32 trained tensors",
    "peft": "peft: round_bf16(round_bf16(x·Wᵀ) + scale·(x·Aᵀ)·Bᵀ), BF16 trained tensors",
    "merged": "merged: round_bf16(x·round_bf16(W + scale·B·A)ᵀ), BF16 trained tensors",
}
_ROUTED_RULES = {
    "native": "routed experts likewise, one by one in torch kernels",
    "peft": "routed experts: x·round_bf16(W + scale·round_bf16(B)·round_bf16(A))ᵀ",
    "merged": "routed experts: x·round_bf16(W + round_bf16(scale·B·A))ᵀ",
}
_QUANTISES = re.compile(r"quant|qdq", re.IGNORECASE)


def name_arithmetic(
    arithmetic: Arithmetic, fused: bool, ranks: int, base_steps: Iterable[str], routed: bool = False
) -> str:
    parts = [_RULES[arithmetic]]
    if arithmetic == "native":
        parts.append("fused kernel" if fused else "torch kernels")
    if routed:
        parts.append(_ROUTED_RULES[arithmetic])
    if ranks > 1:
        parts.append(f"FP32 sums over {ranks} ranks")
    if steps := list(base_steps):
        parts.append(f"keeps the base's {', '.join(steps)}")
    return "; ".join(parts)


def find_base_steps(model: nn.Module) -> list[str]:
    """Quantiser modules, hooks, and layers with a forward of their own. Inline code is unseen."""
    places = defaultdict(set)
    for name, module in model.named_modules():
        for step in _steps_of(name, module):
            places[step].add(any_layer(name) or "the model")
    steps = [f"{step} at {' and '.join(sorted(at))}" for step, at in sorted(places.items())]
    declared = getattr(getattr(model, "config", None), "quantization_config", None)
    if declared is not None:
        fields = declared if isinstance(declared, Mapping) else vars(declared)
        method = fields.get("quant_method")
        steps.append(f"quantization_config {getattr(method, 'value', method)}")
    return steps


def _steps_of(name: str, module: nn.Module) -> Iterator[str]:
    kind = type(module).__name__
    is_layer = kind_of(module) is not None
    if (is_layer and has_own_forward(module)) or _QUANTISES.search(kind + name.rpartition(".")[2]):
        settings = "" if is_layer else module.extra_repr()
        yield f"{kind}({settings})" if settings else kind
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        function: Any = getattr(hook, "func", hook)
        # transformers hooks its layers to collect hidden states, and changes nothing.
        if not str(getattr(function, "__module__", "")).startswith("transformers.utils"):
            yield f"hook {getattr(function, '__name__', type(function).__name__)}"


def any_layer(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
