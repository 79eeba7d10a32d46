"""One function sets all determinism."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from harness.config import Runtime
from harness.errors import UsageError
from harness.kernels.portable import VERSION
from harness.kernels.portable.mode import portable_arithmetic

# Not CUBLAS_WORKSPACE_CONFIG: torch gives each stream a workspace of its own, which is all that
# cuBLAS needs to repeat, and setting the variable doubles the cost of launching a product.
_CUDA_ENVIRONMENT = {
    # "FP32" in Triton, and in fla's triangular solve, is TF32 unless these say otherwise.
    "TRITON_F32_DEFAULT": "ieee",
    "FLA_TRIL_PRECISION": "ieee",
    # fla would swap its Triton kernels for those of whatever else is installed.
    "FLA_DISABLE_BACKEND_DISPATCH": "1",
}


def set_determinism(runtime: Runtime, seed: int) -> None:
    """The same bits across processes, on one runtime. Call it before any other work.

    Triton's launch configs are pinned where kernels are bound. A variable that the user has set
    is kept, and the receipt shows it.
    """
    if runtime.device == "cuda":
        unset = {key: value for key, value in _CUDA_ENVIRONMENT.items() if key not in os.environ}
        if unset and "fla" in sys.modules:
            raise UsageError(f"fla was imported before {', '.join(unset)} could be set")
        os.environ.update(unset)
    # torchrun sets this for its workers. It has no say here, so it must not pass for a new runtime.
    os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(runtime.threads)
    torch.set_deterministic_debug_mode("error")
    # That mode would fill fresh memory with NaN, for a tenth of a step's time. The gates do that.
    cast(Any, torch.utils.deterministic).fill_uninitialized_memory = False
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.manual_seed(seed)


@contextmanager
def arithmetic_of(runtime: Runtime) -> Iterator[dict[str, int]]:
    """A stage does all its work inside, from loading a model on. Gives the results that say so."""
    with portable_arithmetic(enabled=runtime.portable):
        yield {"portable": VERSION} if runtime.portable else {}
