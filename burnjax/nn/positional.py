"""Positional encodings. Their tables are computed as needed, and never stored."""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt

from burnjax import ops
from burnjax._utils.checks import FLOATS, check_shape, operand
from burnjax.core import Module
from burnjax.nn.checks import check_room, nan_unless
from burnjax.nn.config import WeightlessConfig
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
