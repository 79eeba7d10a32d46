"""Our own fused operators. Each `*_triton` module holds one operator's Triton kernels."""
