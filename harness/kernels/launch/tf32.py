"""TF32 for the one FP32 product in fla's BF16 kernels that is slow without it.

The kernel scales BF16 queries by their decay, which widens them. In full FP32 their product leaves
the matrix units, and the kernel takes three times as long, for a result that it rounds to BF16.
"""

import functools
from typing import Any

KERNEL = "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"
_ALONE = ("tf32",)


@functools.cache
def launch_options() -> dict[str, Any]:
    """Triton has one default for a whole process. An option, though, is in its cache's key."""
    from triton.language.semantic import TritonSemantic

    parse = TritonSemantic._str_to_dot_input_precision

    def choose(semantic: Any, default: str) -> Any:
        allowed = semantic.builder.options.allowed_dot_input_precisions
        return parse(semantic, "tf32" if allowed == _ALONE else default)

    TritonSemantic._str_to_dot_input_precision = choose
    return {"allowed_dot_input_precisions": _ALONE}
