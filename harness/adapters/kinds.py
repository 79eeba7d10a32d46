"""Which of a base's layers can take a delta, and how each one holds its matrix."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from harness.kernels.lazy import LazyTensor

Kind = Literal["linear", "transposed", "grouped", "embedding"]

_TRANSPOSED = (Conv1D, nn.Embedding)
_PLAIN_FORWARDS = (nn.Linear.forward, Conv1D.forward, nn.Embedding.forward)


def kind_of(module: nn.Module) -> Kind | None:
    if isinstance(module, nn.Linear):
        return "grouped" if isinstance(getattr(module, "n_groups", None), int) else "linear"
    if isinstance(module, Conv1D):
        return "transposed"
    return "embedding" if isinstance(module, nn.Embedding) else None


def matrix(module: Any) -> Tensor:
    """The weight as (outputs, inputs): a view, never a copy."""
    return module.weight.T if isinstance(module, _TRANSPOSED) else module.weight


def factor_shapes(module: Any, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    outputs, inputs = matrix(module).shape
    if kind_of(module) == "grouped":
        groups = module.n_groups
        return (groups, rank, inputs), (groups, outputs // groups, rank)
    return (rank, inputs), (outputs, rank)


def has_own_forward(module: nn.Module) -> bool:
    """As when it quantises and dequantises its input, or scales an embedding."""
    # Falcon's is `x @ weight.T`, and rounds a second time only where it has a bias.
    is_falcon = type(module).forward.__qualname__ == "FalconLinear.forward" and module.bias is None
    own = "forward" in vars(module) or not (is_falcon or type(module).forward in _PLAIN_FORWARDS)
    return own and kind_of(module) != "grouped"


class Substitution(TorchFunctionMode):
    """Lets a layer's own forward run, with our product in place of its one use of the weight."""

    def __init__(self, module: nn.Module, product: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._module, self._product = module, product
        self.uses = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (functional.linear, functional.embedding):
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            own_bias = func is functional.embedding or given.get("bias") is self._module.bias
            if given["weight"] is self._module.weight and own_bias:
                self.uses += 1
                return self._product(given["input"])
        return func(*args, **kwargs)


def why_unfit(module: nn.Module) -> tuple[str, str] | None:
    """The reason that this layer cannot take a delta, and what to do about it."""
    weight = getattr(module, "weight", None)
    is_layer = kind_of(module) is not None and isinstance(weight, Tensor)
    if not (is_layer or _is_quantised(module, weight)):
        return "targets are not linear or embedding layers", ""
    if unfit := why_weight_unfit(module, weight):
        return unfit
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "targets are never called: nn.MultiheadAttention reads their weights itself", ""
    if getattr(module, "max_norm", None) is not None:
        return "embeddings have max_norm, which rewrites their weights as they run", ""
    if not computes_plain_product(module):
        return (
            "targets compute something other than a product with their own weight",
            "A weight that is quantised or transformed at each call cannot take a plain delta.",
        )
    return None


def why_weight_unfit(module: nn.Module, weight: Any) -> tuple[str, str] | None:
    if _is_quantised(module, weight):
        return "adapted matrices are quantised", "Load the base in BF16, or in bitsandbytes' NF4."
    if weight.dtype != torch.bfloat16:
        return "adapted matrices are not BF16", "Load the base with dtype=torch.bfloat16."
    return None


def _is_quantised(module: nn.Module, weight: Any) -> bool:
    if hasattr(module, "qweight") or hasattr(module, "_packed_params"):
        return True
    if not isinstance(weight, Tensor):
        return False
    subclassed = type(weight) not in (Tensor, nn.Parameter, LazyTensor)
    return subclassed or not weight.is_floating_point() or weight.element_size() == 1


@torch.no_grad()
def computes_plain_product(module: Any) -> bool:
    """Tried on a small input, where the layer's class does not settle it."""
    try:
        if kind_of(module) == "grouped":
            return _is_block_diagonal(module)
        return not has_own_forward(module) or _uses_weight_once(module)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False  # It does not take what such a layer takes.


def _uses_weight_once(module: Any) -> bool:
    weight = matrix(module)
    outputs, inputs = weight.shape
    if kind_of(module) == "embedding":
        probe, result = weight.new_zeros(1, 1, dtype=torch.long), weight.new_zeros(1, 1, outputs)
    else:
        probe, result = weight.new_ones(1, inputs), weight.new_zeros(1, outputs)
    with Substitution(module, lambda _: result) as substitution:
        module.forward(probe)
    return substitution.uses == 1


def _is_block_diagonal(module: Any) -> bool:
    groups, inputs = module.n_groups, module.weight.shape[1]
    # Large and small values would show a clamp or a quantiser inside the layer.
    sizes = torch.tensor([1e-3, 1.0, 1e4]).view(3, 1, 1)
    probe = torch.randn(3, groups, inputs, generator=torch.Generator().manual_seed(0)) * sizes
    probe = probe.to(module.weight)
    expected = torch.bmm(probe.transpose(0, 1), module.weight.view(groups, -1, inputs).mT)
    return module.bias is None and torch.equal(module.forward(probe), expected.transpose(0, 1))
