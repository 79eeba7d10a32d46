"""BF16 training on a CPU that has no kernel for its products."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.kernels.cpu_products import quick_bf16_products


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = []

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "bmm", "addmm"):
            self.types.append(args[0].dtype)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("has_kernel", "used"), [(False, torch.float32), (True, torch.bfloat16)])
def test_products_are_widened_only_there_and_rounded_once(has_kernel, used):
    def work(x, weight, bias):
        y = torch.nn.functional.linear(x.requires_grad_(), weight, bias)
        return y, *torch.autograd.grad(y, x, x.detach()), x[None] @ x[None].detach()

    # Whole numbers, so that each sum is exact in FP32, and not in BF16.
    draw = torch.Generator().manual_seed(0)
    inputs = [torch.randint(-99, 99, size, generator=draw) for size in ((40, 40), (40, 40), (40,))]
    narrow = [x.bfloat16() for x in inputs]
    with (
        patch.object(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_kernel),
        Products() as seen,
        quick_bf16_products(narrow[0]),
    ):
        found = work(*narrow)
    assert seen.types == [used] * 3
    if not has_kernel:
        for ours, exact in zip(found, work(*(x.double() for x in inputs)), strict=True):
            assert ours.equal(exact.bfloat16())
