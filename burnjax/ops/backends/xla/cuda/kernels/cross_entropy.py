"""The step of the fused loss between its matrix products."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _logits(
    logits: tensor, bias: tensor, at: tensor, CLASSES: constexpr, STRIDE: constexpr
) -> tensor:
    # Masked by the stride, which is aligned, so that the loads are whole vectors.
    x = tl.load(logits + at, at < STRIDE, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + at, at < STRIDE, 0.0).to(tl.float32)
    return tl.where(at < CLASSES, x, float("-inf"))


@triton.jit
def softmax_weights(
    logits: tensor, bias: tensor, labels: tensor, row_max: tensor, row_sum: tensor, picked: tensor,
    CLASSES: constexpr, STRIDE: constexpr, BLOCK: constexpr, OVERWRITES: constexpr,
) -> None:  # fmt: skip
    """A program takes one row. Its second pass finds the row in the L2 cache."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    label = tl.load(labels + row)
    inside = tl.minimum(tl.maximum(label, 0), CLASSES - 1)
    tl.store(picked + row, _logits(logits, bias, inside, CLASSES, STRIDE))

    maximum, total = -3.4028234e38, 0.0  # Not -inf, which a block of -inf would make NaN.
    for first in range(0, STRIDE, BLOCK):
        x = _logits(logits, bias, first + tl.arange(0, BLOCK), CLASSES, STRIDE)
        new_maximum = tl.maximum(maximum, tl.max(x))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(x - new_maximum))
        maximum = new_maximum
    tl.store(row_max + row, maximum)
    tl.store(row_sum + row, total)

    if OVERWRITES:
        tl.debug_barrier()  # Every thread has read the target's logit.
        for first in range(0, STRIDE, BLOCK):
            at = first + tl.arange(0, BLOCK)
            weights = tl.exp(_logits(logits, bias, at, CLASSES, STRIDE) - maximum)
            weights = tl.where(at == label, 0.0, weights)
            tl.store(logits + at, weights.to(logits.dtype.element_ty), at < STRIDE)
