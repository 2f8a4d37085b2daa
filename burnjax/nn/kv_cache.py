"""The KV cache of attention."""

from typing import NamedTuple

from jax import Array


class KeyValue(NamedTuple):
    """What queries attend to."""

    key: Array  # [batch, heads, steps, d_head], as is the value.
    value: Array
    mask_pad: Array | None  # [batch, steps]


class KeyValueCache(NamedTuple):
    """The keys and values of past steps. Its length is fixed, so decoding changes no shape."""

    memory: KeyValue
    position: Array  # How many steps it holds.


class KVCache(NamedTuple):
    """The KV cache of an `Attention`. Its length is fixed, so decoding changes no shape.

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
