"""A Triton kernel whose operations come in pairs that a cache could confuse."""

import triton
import triton.language as tl


@triton.jit
def kernel(first, second, out):
    n = tl.arange(0, 2)
    x, y = tl.load(first + n), tl.load(second + n)
    tl.store(out + n, x * x)
    tl.store(out + 2 + n, x * y)
    tl.store(out + 4 + n, x * 2.0)
    tl.store(out + 6 + n, x * -2.0)
