"""Attention masks. In each, true hides a key."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from burnjax._utils.checks import integer
from burnjax.core.dtypes import as_array


class PaddedTokens(NamedTuple):
    tensor: Array
    mask: Array


def generate_autoregressive_mask(batch_size: int, seq_length: int) -> Array:
    """Return a causal mask of `[batch_size, seq_length, seq_length]`, for `mask_attn`.

    It is true above the diagonal, which hides the later steps. `is_causal=True` does the same more
    cheaply.

    >>> nn.generate_autoregressive_mask(1, 2).tolist()
    [[[False, True], [False, False]]]
    """
    batch = integer("generate_autoregressive_mask", "batch_size", batch_size, minimum=0)
    steps = integer("generate_autoregressive_mask", "seq_length", seq_length, minimum=0)
    return jnp.broadcast_to(~jnp.tri(steps, dtype=bool), (batch, steps, steps))


def generate_padding_mask(
    pad_token: int, tokens_list: Sequence[Sequence[int]], max_seq_length: int | None = None
) -> PaddedTokens:
    """Pad sequences of tokens at the end to one length, and make their `mask_pad`.

    Args:
        pad_token: The token to pad with.
        tokens_list: The sequences, of any lengths.
        max_seq_length: Longer sequences are cut to this.

    Returns:
        The named tuple `(tensor, mask)`, both `[sequences, steps]`. The mask is true wherever the
        token is `pad_token`.

    >>> tokens, mask = nn.generate_padding_mask(0, [[5, 6], [7]])
    >>> tokens.tolist(), mask.tolist()
    ([[5, 6], [7, 0]], [[False, False], [False, True]])
    """
    caller = "generate_padding_mask"
    if max_seq_length is not None:
        integer(caller, "max_seq_length", max_seq_length, minimum=1)
    rows = [np.asarray(tokens)[:max_seq_length] for tokens in tokens_list]
    shape = (len(rows), max(map(len, rows), default=0))
    padded = np.full(shape, integer(caller, "pad_token", pad_token))
    for number, row in enumerate(rows):
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise TypeError(f"{caller} got {row!r:.60} as sequence {number}, but expected ints.")
        padded[number, : len(row)] = row
    tensor = as_array(padded, f"The tokens of {caller}")
    return PaddedTokens(tensor, tensor == pad_token)
