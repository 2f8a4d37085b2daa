"""Positional encodings. The sinusoidal and rotary tables are computed as needed, never stored."""

import math
from collections.abc import Callable
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_shape, operand
from burnjax.core import Module
from burnjax.nn.checks import check_room, nan_unless
from burnjax.nn.config import LayerConfig, WeightlessConfig
from burnjax.nn.embedding import Embedding, EmbeddingConfig
from burnjax.nn.initializers import Initializer, Normal
from burnjax.nn.rope import rotated, unscaled_frequencies

_Even = Annotated[int, Field(gt=0, multiple_of=2)]


def _angles(
    layer: str, x: Array, start: ArrayLike, frequencies: NDArray[np.float64], maximum: int
) -> Array:
    """Return a `[steps, d_model / 2]` table, which is NaN if the steps do not fit."""
    d_model = 2 * len(frequencies)
    if x.ndim < 2 or x.shape[-1] != d_model:
        raise ValueError(
            f"{layer} got input of shape {x.shape}, but expected (..., steps, {d_model}). "
            "Set d_model to the size of the last dim."
        )
    first, steps = operand(layer, start, ("int",), "start"), x.shape[-2]
    check_shape(layer, "start", first, ())
    fits = check_room(layer, start, steps, maximum, "Shorten the input, or allow a longer one.")
    wide = jnp.promote_types(x.dtype, jnp.float32)
    rates = jnp.asarray(frequencies, wide)
    return nan_unless(fits, jnp.outer((first + jnp.arange(steps)).astype(wide), rates))


class PositionalEncoding(Module):
    """Adds the sinusoidal positional encoding to `[..., steps, d_model]`.

    With `angle = position / max_timescale ** (2 * i / d_model)`, feature `2 * i` gains
    `sin(angle)`, and feature `2 * i + 1` gains `cos(angle)`.
    """

    d_model: int
    max_sequence_size: int
    max_timescale: float

    def forward(self, x: Array, start: ArrayLike = 0) -> Array:
        """`start` is the first step's position, as with a KV cache. It may be traced."""
        x = operand("PositionalEncoding", x, FLOATS)
        options = unscaled_frequencies(self.d_model, self.max_timescale), self.max_sequence_size
        angles = _angles("PositionalEncoding", x, start, *options)
        pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).astype(x.dtype)
        return ops.add(x, ops.flatten(pairs, -2))


class PositionalEncodingConfig(WeightlessConfig[PositionalEncoding]):
    """Builds a `PositionalEncoding`.

    Attributes:
        d_model: The size of the last dim. It must be even.
        max_sequence_size: The number of positions. Going past it raises, or gives NaN under jit.
        max_timescale: The base of the wavelengths, which grow from `2π` towards `2π` times this.
    """

    d_model: _Even
    max_sequence_size: PositiveInt = 5000
    max_timescale: PositiveFloat = 10000.0


class RotaryEncoding(Module):
    """Rotary position embedding (RoPE), for queries or keys of `[..., steps, d_model]`.

    Features `2 * i` and `2 * i + 1` are rotated together, by the angle
    `position / theta ** (2 * i / d_model)`. This is the interleaved form. The "rotate half" form
    pairs feature `i` with `i + d_model / 2` instead.

    Attributes:
        frequencies: If they were scaled, each pair's angle at position 1.

    >>> rope = nn.RotaryEncodingConfig(16, 2).init()
    >>> rope(jnp.array([[1.0, 0.0]]), start=1)  # cos(1) and sin(1)
    Array([[0.540..., 0.841...]], dtype=float32)
    """

    max_sequence_length: int
    d_model: int
    theta: float
    frequencies: tuple[float, ...] | None = None

    def forward(self, x: Array, start: ArrayLike = 0) -> Array:
        """`start` is the first step's position, as with a KV cache. It may be traced."""
        x = operand("RotaryEncoding", x, FLOATS)
        frequencies = np.asarray(self.frequencies or unscaled_frequencies(self.d_model, self.theta))
        angles = _angles("RotaryEncoding", x, start, frequencies, self.max_sequence_length)
        return rotated(x, angles, interleaved=True)


class RotaryEncodingConfig(WeightlessConfig[RotaryEncoding]):
    """Builds a `RotaryEncoding`.

    Attributes:
        max_sequence_length: The number of positions. Going past it raises, or gives NaN under jit.
        d_model: The size of one attention head. It must be even.
        theta: The base of the wavelengths, often called `rope_theta`.
    """

    max_sequence_length: PositiveInt
    d_model: _Even
    theta: PositiveFloat = 10000.0

    def init_with_frequency_scaling(
        self, scaling: Callable[[NDArray[np.float64]], ArrayLike]
    ) -> RotaryEncoding:
        """Return the layer with other frequencies, as for a longer context.

        `scaling` maps the vector of all `d_model / 2`, and is called once. `Rope` has the usual
        scalings by name.

        >>> rope = nn.RotaryEncodingConfig(16, 4).init_with_frequency_scaling(lambda x: x / 2)
        >>> rope.frequencies
        (0.5, 0.005)
        """
        with jax.ensure_compile_time_eval():  # It may use jnp, in a model that is built under jit.
            scaled = np.asarray(scaling(unscaled_frequencies(self.d_model, self.theta)), np.float64)
        if scaled.shape != (self.d_model // 2,) or not np.isfinite(scaled).all():
            raise ValueError(
                f"The frequency scaling returned {scaled}, but expected {self.d_model // 2} finite "
                "numbers: one for each frequency that it got."
            )
        return self._build(frequencies=tuple(scaled.tolist()))


class RelativePositionBias(Module):
    """A learned bias on each head's attention scores, by the distance from query to key, as in T5.

    Half the buckets hold one distance each. The others grow logarithmically up to `max_distance`.

    Attributes:
        table: `[n_buckets, n_heads]`.
        bidirectional: Whether the keys after a query have half the buckets.

    >>> bias = nn.RelativePositionBiasConfig(2).init(key)
    >>> bias(jnp.arange(3), jnp.arange(5)).shape
    (2, 3, 5)
    """

    table: Embedding
    n_buckets: int
    max_distance: int
    bidirectional: bool

    def forward(self, queries: Array, keys: Array) -> Array:
        """Positions `[..., queries]` and `[keys]` give `[..., heads, queries, keys]`."""
        queries, keys = (
            operand("RelativePositionBias", x, ("int",), "positions") for x in (queries, keys)
        )
        ahead = ops.sub(keys, queries[..., None]).clip(-self.max_distance, self.max_distance)
        by_distance = self.table(jnp.asarray(self._buckets()))
        return jnp.moveaxis(ops.embedding(by_distance, ahead + self.max_distance), -1, -3)

    def _buckets(self) -> np.ndarray:
        """Return that of each key from `max_distance` before a query to as far after it."""
        ahead = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.n_buckets // 2 if self.bidirectional else self.n_buckets
        distance, exact = abs(ahead) if self.bidirectional else (-ahead).clip(0), count // 2
        # In float32, whose rounding decided the buckets with which T5 was trained.
        growth = np.log((distance.clip(exact) / exact).astype(np.float32))
        far = exact + (growth / math.log(self.max_distance / exact) * (count - exact)).astype(int)
        buckets = np.where(distance < exact, distance, far.clip(max=count - 1))
        return np.array(buckets + count * (self.bidirectional & (ahead > 0)), np.int32)


class RelativePositionBiasConfig(LayerConfig[RelativePositionBias]):
    """Builds a `RelativePositionBias`.

    Attributes:
        n_heads: The number of query heads.
        n_buckets: The number of ranges into which distances fall.
        max_distance: All longer distances share its bucket.
        bidirectional: Whether keys may come after a query, as in an encoder.
        initializer: How the table is drawn.
    """

    n_heads: PositiveInt
    n_buckets: Annotated[int, Field(ge=4)] = 32
    max_distance: PositiveInt = 128
    bidirectional: bool = True
    initializer: Initializer = Normal(0.0, 0.02)

    @model_validator(mode="after")
    def _check_distance(self) -> Self:
        if self.max_distance <= self.n_buckets // 2:
            raise ValueError(
                f"max_distance is {self.max_distance}, but should be above half of n_buckets, "
                f"which is {self.n_buckets}."
            )
        return self

    def init(self, key: Array) -> RelativePositionBias:
        """Return the layer, with a table drawn from `key`."""
        table = EmbeddingConfig(self.n_buckets, self.n_heads, initializer=self.initializer)
        return self._build(table=table.init(key))
