"""The KV cache of attention."""

from typing import NamedTuple

from jax import Array


class KeyValue(NamedTuple):
    """What queries attend to."""

    key: Array  # [batch, heads, steps, d_head], as is the value.
    value: Array
    mask_pad: Array | None  # [batch, steps]


class KVCache(NamedTuple):
    """The keys and values of past steps. Its length is fixed, so decoding changes no shape.

    Attributes:
        key: `[batch, n_heads_kv, length, d_head]`, filled from the front, without padding.
        value: In the same shape.
        position: `[batch]`: how many steps each row holds.
        memory: In a block with cross-attention, the keys and values of the encoder's output.
    """

    key: Array
    value: Array
    position: Array
    memory: KeyValue | None = None


def check_cached_rows(x: Array, cached: Array) -> None:
    if x.shape[0] != cached.shape[0]:
        raise ValueError(
            f"Got input of shape {x.shape}, but its KV cache is for {cached.shape[0]} rows. Make "
            "another with init_cache."
        )
