"""Which products run in TF32, read from real compiles for an H100."""

from unittest.mock import patch

import pytest
import torch

from harness.gates.engine.workers import fresh_processes
from harness.kernels.launch import tf32
from harness.kernels.launch.launches import launch_with
from tests.kernels.hopper import Hopper

pytest.importorskip("fla")
pytestmark = pytest.mark.slow


def products_in_tf32():
    import triton
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    triton.runtime.driver.set_active(Hopper())
    found = []

    def compile_first(tuner, *args, **kwargs):
        kernel = launch_with(tuner, tuner.configs[0], args, kwargs | {"warmup": True})
        found.append("inputPrecision = tf32" in kernel.asm["ttir"])

    def backward(dtype):
        x, decay = torch.ones(1, 64, 1, 16, dtype=dtype), torch.ones(1, 64, 1)
        chunk_delta_h.chunk_gated_delta_rule_bwd_dhu(q=x, k=x, w=x, do=x, dv=x, g=decay, scale=1.0)

    tuner = getattr(chunk_delta_h, tf32.KERNEL).fn
    assert isinstance(tuner, Autotuner)
    with patch.object(type(tuner), "run", compile_first):
        with patch.object(tf32, "KERNEL", "another"):
            backward(torch.bfloat16)  # it is in Triton's cache, and must not be taken for the next
        backward(torch.bfloat16)
        backward(torch.float32)
    return found


def test_only_the_named_kernel_uses_tf32_and_only_in_bf16(tmp_path):
    environment = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_F32_DEFAULT": "ieee"}
    with fresh_processes(1, "1", environment | {"TRITON_INTERPRET": "0"}) as pool:
        assert pool.submit(products_in_tf32).result() == [False, True, False]
