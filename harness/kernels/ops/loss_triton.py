"""The Triton kernel behind `loss`. Importing this module imports Triton."""

# Triton reads annotations as types of its own, so run-time arguments carry none.
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def cross_entropy(
    logits, labels, losses, dlogits, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """A row's loss, and `scale` times its gradient. A program owns the row, so no sum races."""
    row = tl.program_id(0).to(tl.int64)
    source, target, label = logits + row * WIDTH, dlogits + row * WIDTH, tl.load(labels + row)
    # A label outside the row gives a loss that is not finite, which stops the run.
    chosen = tl.load(source + label, (label >= 0) & (label < WIDTH), float("-inf"))
    peak, total = tl.load(source), tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        block = tl.load(source + c, c < WIDTH, float("-inf"))
        higher = tl.maximum(peak, tl.max(block))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(block - higher))
        peak = higher
    tl.store(losses + row, peak - chosen + tl.log(total))
    for start in range(0, WIDTH, BLOCK):
        c = start + tl.arange(0, BLOCK)
        share = tl.exp(tl.load(source + c, c < WIDTH, 0.0) - peak) / total
        gradient = scale * tl.where(c == label, share - 1, share)
        tl.store(target + c, gradient.to(dlogits.dtype.element_ty), c < WIDTH)
