"""Bind a model's kernels to named back ends.

Left alone, transformers picks a package or falls back to PyTorch, with one warning at most.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor

from harness.errors import KernelDidNotRun
from harness.kernels import experts
from harness.kernels.bound import Bound
from harness.kernels.launch.launches import pinned_launches
from harness.kernels.ops import lora, loss
from harness.kernels.packages import require_triton
from harness.kernels.patching import replaced
from harness.kernels.portable import PORTABLE
from harness.kernels.portable.lora import adapted_linear
from harness.kernels.portable.mode import is_portable
from harness.kernels.usage import Usage, uses_triton

_BOUND = "bound"


def route_attention(model: Any) -> None:
    """From now on the model runs only where kernels are bound.

    transformers makes no mask for an attention that it does not know, even inside a graph.
    """
    model.config.get_text_config()._attn_implementation = _BOUND


def is_routed(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == _BOUND


@contextmanager
def bind_shared(chosen: Mapping[str, str], device: str) -> Iterator[Bound]:
    """Attention, the experts and the LoRA layer, which are the same in every family."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if PORTABLE in chosen.values() and not is_portable():
        raise KernelDidNotRun("the portable kernels were bound outside portable arithmetic")
    if PORTABLE in chosen.values() and device == "cuda":
        require_triton(device)
    usage = Usage(chosen)
    with ExitStack() as stack:
        if uses_triton(chosen):
            require_triton(device)
            usage.launches = stack.enter_context(pinned_launches())
        bound = Bound(usage, device)
        if bound.attention_kernel in chosen:
            attend = bound.attention
            stack.enter_context(replaced(ALL_ATTENTION_FUNCTIONS, get_interface=lambda *_: attend))
        if "experts" in chosen:
            stack.enter_context(replaced(experts, run=bound.experts))
        if "lora" in chosen:
            bind_lora = _portable_lora if chosen["lora"] == PORTABLE else _fused_lora
            stack.enter_context(bind_lora(usage))
        yield bound


def _portable_lora(usage: Usage) -> AbstractContextManager[None]:
    from peft.tuners.lora import Linear

    def forward(layer: Any, x: Tensor) -> Tensor:
        return adapted_linear(x, *lora.peft_arguments(layer, x))

    return replaced(Linear, forward=usage.counting("lora", forward))


@contextmanager
def _fused_lora(usage: Usage) -> Iterator[None]:
    from peft.tuners.lora import Linear

    with (
        replaced(Linear, forward=usage.counting("lora", lora.peft_forward)),
        replaced(lora, project=lora.joined_projections, project_gated=lora.joined_with_glu),
        replaced(lora, project_logits=usage.counting("lora", lora.fused_logits)),
        replaced(loss, output_loss=usage.counting("lora", loss.fused_output_loss)),
    ):
        yield
