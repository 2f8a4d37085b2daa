"""The tiles of flash attention.

Each is the largest that the compiler fits into a card's registers and shared memory, with dropout
and padding. None has been timed.
"""

from typing import NamedTuple

from burnjax.ops.backends.xla.cuda import card
from burnjax.ops.base.kernels.attention import AttentionInputs


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


_KERNELS = ("forward", "query_grad", "key_value_grads")

# For each of those kernels, by the widest head.
_AMPERE = {
    64: ((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3)),
    128: ((128, 64, 8, 3), (128, 32, 8, 3), (32, 64, 8, 2)),
    256: ((128, 32, 8, 2), (64, 32, 8, 2), (32, 64, 8, 2)),
}
_HOPPER_AND_BLACKWELL = {
    64: ((128, 64, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
    128: ((128, 64, 8, 3), (128, 64, 8, 2), (32, 128, 8, 3)),
    256: ((128, 32, 8, 2), (128, 32, 8, 2), (32, 64, 8, 2)),
}
_BY_CARD = {80: _AMPERE, 90: _HOPPER_AND_BLACKWELL, 100: _HOPPER_AND_BLACKWELL}
# The other cards, such as Ada, have 99 KiB of shared memory. The next tables fit those too.
_OTHER_CARDS = {
    64: ((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3)),
    128: ((128, 32, 8, 3), (64, 32, 4, 2), (32, 64, 8, 2)),
    256: ((64, 32, 8, 2), (64, 16, 8, 2), (16, 64, 8, 2)),
}
_WITH_MORE_FOR_EACH_SCORE = {  # A bias, a soft cap or a dense mask.
    64: ((64, 32, 8, 2), (64, 32, 8, 2), (32, 64, 8, 2)),
    128: ((64, 32, 8, 2), (64, 32, 8, 2), (32, 64, 8, 2)),
    256: ((64, 32, 8, 2), (64, 16, 8, 2), (16, 64, 8, 2)),
}
_FLOAT32 = {
    64: ((64, 32, 8, 2), (64, 32, 8, 2), (32, 64, 8, 2)),
    128: ((64, 32, 8, 2), (64, 16, 8, 2), (16, 64, 8, 2)),
    256: ((32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
}


def choose(kernel: str, inputs: AttentionInputs, width: int) -> Tile:
    """`width` is the heads', padded to a power of two."""
    row_bytes = width * inputs.query.dtype.itemsize
    if kernel == "decode":
        return Tile(16, min(64, 2**14 // row_bytes), 4, 2)
    if kernel == "bias_grad":
        side = 32 if row_bytes <= 512 else 16
        return Tile(side, side, 8, 1)
    has_dense_mask = inputs.mask is not None and inputs.mask.shape[2] > 1
    if inputs.query.dtype.itemsize == 4:
        table = _FLOAT32
    elif has_dense_mask or inputs.bias is not None or inputs.softcap is not None:
        table = _WITH_MORE_FOR_EACH_SCORE
    else:
        table = _BY_CARD.get(card.compute_capability(), _OTHER_CARDS)
    return Tile(*table[max(width, 64)][_KERNELS.index(kernel)])
