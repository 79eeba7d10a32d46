"""Training's BF16 products, on a CPU whose libraries have no kernel for them.

There, torch can take 70 times as long as it does in FP32. Widening is exact, so this is the same
sum in another order, and is still rounded once.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from harness.kernels.portable.mode import is_portable

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default}


def quick_bf16_products(like: Tensor) -> AbstractContextManager[Any]:
    """For work in the type of `like`, and on its device."""
    is_narrow = like.is_cpu and like.dtype == torch.bfloat16 and not is_portable()
    return _Widening() if is_narrow and not _has_bf16_kernel() else nullcontext()


def _has_bf16_kernel() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _Widening(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or each operator would pay for a wrapper that keeps torch.compile out

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _PRODUCTS and all(x.dtype == torch.bfloat16 for x in args):
            return op(*(x.float() for x in args), **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})
