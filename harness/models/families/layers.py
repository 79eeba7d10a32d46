"""Forward functions for layers that several families have. Each takes the layer, then `Bound`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from harness.errors import HarnessError
from harness.kernels import experts
from harness.kernels.bound import Bound
from harness.kernels.ops import lora
from harness.kernels.patching import replaced

Forwards = Mapping[str, Callable[..., Any]]
Routed = tuple[Tensor, Tensor, Tensor]
"""The logits, the weights and the experts, as transformers' routers give them."""


@contextmanager
def forwards(bound: Bound, code: Any, by_class: Forwards) -> Iterator[None]:
    """Inside, the classes of these names in the module `code` run these functions."""
    with ExitStack() as stack:
        for name, forward in by_class.items():
            stack.enter_context(
                replaced(getattr(code, name), forward=partialmethod(forward, bound))
            )
        yield


def expert_kernels(use: str) -> dict[str, str]:
    return {"routing": "torch", "experts": "fused" if use == "fla" else "torch"}


def fused_kernels(use: str, *names: str) -> dict[str, str]:
    """Kernels that have no back end in PyTorch, where the model's own code serves."""
    return dict.fromkeys(names, "fused") if use == "fla" else {}


def if_fused(bound: Bound, by_class: Forwards) -> dict[str, Callable[..., Any]]:
    return dict(by_class) if "norm" in bound.usage.backends else {}


def rms_norm(layer: Any, bound: Bound, x: Tensor, **rotation: Tensor) -> Tensor:
    # The kernel multiplies by one plus its weight.
    return bound.norm(x, layer.weight.float() - 1, layer.variance_epsilon, **rotation)


def swiglu_mlp(layer: Any, bound: Bound, x: Tensor) -> Tensor:
    require_silu(layer.config.hidden_act)
    gate, up = lora.project(x, layer.gate_proj, layer.up_proj)
    return swiglu(bound, gate, up, layer.down_proj)


def swiglu(bound: Bound, gate: Tensor, up: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
    return lora.project_gated(down, partial(bound.glu, silu=True), gate, up)


def routed_experts(layer: Any, bound: Bound, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return experts.forward(layer, x, chosen, weights)


def softmax_router(layer: Any, bound: Bound, x: Tensor) -> Routed:
    logits = linear(x.flatten(0, -2).to(layer.weight.dtype), layer.weight)
    normalise = getattr(layer, "norm_topk_prob", True)
    return logits, *bound.route(logits, layer.top_k, normalise=normalise)


def sigmoid_router(layer: Any, bound: Bound, x: Tensor) -> Routed:
    logits = linear(x.flatten(0, -2).float(), layer.weight.float())
    return logits, *bound.route(
        logits,
        layer.top_k,
        normalise=layer.norm_topk_prob,
        bias=layer.e_score_correction_bias,
        groups=layer.num_group,
        kept_groups=layer.topk_group,
        scale=layer.routed_scaling_factor,
    )


def require_silu(activation: str) -> None:
    if activation != "silu":
        raise HarnessError(
            f"the fused layers compute SiLU, not {activation}: set kernels.use: torch"
        )
