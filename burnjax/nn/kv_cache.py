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
