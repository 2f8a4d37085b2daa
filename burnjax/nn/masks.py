"""Making attention masks, in which true means hidden."""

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
    """Return a `[batch, seq, seq]` mask that hides later steps. `is_causal=True` is cheaper."""
    batch = integer("generate_autoregressive_mask", "batch_size", batch_size, minimum=0)
    steps = integer("generate_autoregressive_mask", "seq_length", seq_length, minimum=0)
    return jnp.broadcast_to(~jnp.tri(steps, dtype=bool), (batch, steps, steps))


def generate_padding_mask(
    pad_token: int, tokens_list: Sequence[Sequence[int]], max_seq_length: int | None = None
) -> PaddedTokens:
    """Pad sequences to the longest, cut at `max_seq_length`, and mask each `pad_token`.

    The tokens and the mask are both `[sequences, steps]`.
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
