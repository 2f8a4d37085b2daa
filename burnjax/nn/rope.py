"""RoPE: rotary position embedding, with the scalings that extend a context."""

import math
from typing import Annotated, Literal, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import FLOATS, operand
from burnjax.core import Config, Module
from burnjax.ops._internal import allow_promotion


class RopeScaling(Config):
    """How RoPE's frequencies are lowered, for a longer context than the model first had.

    Attributes:
        kind: `"linear"` divides all by `factor`. `"llama3"` and `"yarn"` divide only the low ones.
            `"dynamic"` (NTK) raises `theta` once the input is longer than the first context.
            `"longrope"` divides each by a factor of its own.
        factor: How many times longer the context is.
        original_max_positions: The first context's length. All but `"linear"` need it.
        low_freq_factor: For `"llama3"`: a frequency with fewer turns in the first context is
            divided in full.
        high_freq_factor: For `"llama3"`: one with more turns is kept.
        beta_slow: For `"yarn"`, as `low_freq_factor`.
        beta_fast: For `"yarn"`, as `high_freq_factor`.
        truncate: For `"yarn"`: whether those two bounds are rounded to whole features.
        attention_factor: Multiplies the output. For `"yarn"` it is `1 + 0.1 * ln(factor)` by
            default, and for `"longrope"` `sqrt(1 + ln(factor) / ln(original_max_positions))`.
        short_factor: For `"longrope"`: a divisor for each frequency, for an input that fits the
            first context.
        long_factor: Likewise for a longer input.
    """

    kind: Literal["linear", "dynamic", "yarn", "llama3", "longrope"]
    factor: PositiveFloat
    original_max_positions: PositiveInt | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_slow: PositiveFloat = 1.0
    beta_fast: PositiveFloat = 32.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind != "linear" and self.original_max_positions is None:
            raise ValueError(f"the kind {self.kind!r} needs original_max_positions.")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor should be above low_freq_factor.")
        if self.kind == "longrope" and self.original_max_positions == 1:
            raise ValueError("the kind 'longrope' needs original_max_positions above 1.")
        return self

    def _check_factors(self, d_rotary: int) -> None:
        counts = len(self.short_factor), len(self.long_factor)
        if self.kind == "longrope" and set(counts) != {d_rotary // 2}:
            raise ValueError(
                f"short_factor has {counts[0]} values and long_factor {counts[1]}, but expected "
                f"one for each of RoPE's {d_rotary // 2} frequencies."
            )


class Rope(Module):
    """Rotates pairs of features of queries or keys, by `position / theta ** (2 * i / d_head)`.

    Unlike `RotaryEncoding`, it takes a position for each row and step, and has no maximum length.

    Attributes:
        interleaved: Whether features `2 * i` and `2 * i + 1` make a pair. Otherwise `i` and
            `i + d_head / 2` do, which is the "rotate half" form of transformers.
        d_rotary: For partial RoPE: only so many features are rotated, as a head of that size.

    >>> nn.RopeConfig(2).init()(jnp.array([[1.0, 0.0]]), jnp.array([1]))  # cos(1) and sin(1)
    Array([[0.540..., 0.841...]], dtype=float32)
    """

    d_head: int
    theta: float = 10000.0
    interleaved: bool = False
    scaling: RopeScaling | None = None
    d_rotary: int | None = None

    def forward(
        self, x: Array, positions: ArrayLike | None = None, *, lengths: Array | None = None
    ) -> Array:
        """Rotate `[..., steps, d_head]`.

        Args:
            x: Queries or keys.
            positions: Ints that broadcast to `[..., steps]`. By default they count from 0.
            lengths: Likewise, the length of each step's document, on which dynamic scaling and
                LongRoPE depend. By default, one more than the largest position of its row.
        """
        x = operand("Rope", x, FLOATS)
        if x.ndim < 2 or x.shape[-1] != self.d_head:
            raise ValueError(
                f"Rope got input of shape {x.shape}, but expected (..., steps, {self.d_head}). "
                "Set d_head to the size of the last dim."
            )
        at = jnp.arange(x.shape[-2]) if positions is None else positions
        at = operand("Rope", at, ("int",), "positions")
        wide = jnp.promote_types(x.dtype, jnp.float32)
        frequencies = jnp.asarray(self._frequencies(at, lengths), wide)
        angles = ops.mul(at.astype(wide)[..., None], frequencies)
        if self.d_rotary is None:
            return rotated(x, angles, self.interleaved, self._gain)
        turned, kept = jnp.split(x, [self.d_rotary], -1)
        return ops.cat([rotated(turned, angles, self.interleaved, self._gain), kept], -1)

    @property
    def _depends_on_length(self) -> bool:
        return self.scaling is not None and self.scaling.kind in ("dynamic", "longrope")

    @property
    def _gain(self) -> float:
        scaling = self.scaling
        if scaling is None or scaling.kind not in ("yarn", "longrope"):
            return 1.0
        if scaling.kind == "yarn":
            return scaling.attention_factor or yarn_gain(scaling.factor)
        growth = math.log(max(scaling.factor, 1), scaling.original_max_positions or 2)
        return scaling.attention_factor or math.sqrt(1 + growth)

    def _frequencies(self, positions: Array, lengths: Array | None) -> ArrayLike:
        width, scaling = self.d_rotary or self.d_head, self.scaling
        pairs, plain = np.arange(width // 2), unscaled_frequencies(width, self.theta)
        if scaling is None:
            return plain
        context = scaling.original_max_positions or 1
        if self._depends_on_length:
            if lengths is None:
                lengths = jnp.atleast_1d(positions).max(-1, keepdims=True, initial=0) + 1
            length = lengths[..., None]
            if scaling.kind == "longrope":
                long, short = plain / scaling.long_factor, plain / scaling.short_factor
                with allow_promotion():
                    return jnp.where(length > context, long, short)
            growth = 1 + scaling.factor * (jnp.maximum(length, context) / context - 1)
            with allow_promotion():
                return plain * growth ** (-2 * pairs / (width - 2))
        divided = np.ones_like(plain)  # The share of each frequency that is divided.
        if scaling.kind == "llama3":
            turns, low, high = (
                context * plain / math.tau,
                scaling.low_freq_factor,
                scaling.high_freq_factor,
            )
            divided = (high - turns) / (high - low)
        elif scaling.kind == "yarn":
            first, last = (
                width / 2 * math.log(context / (math.tau * turns), self.theta)
                for turns in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, width - 1)
            divided = (pairs - first) / (last - first or 1e-3)
        scaled: ArrayLike = plain * (1 + divided.clip(0, 1) * (1 / scaling.factor - 1))
        return scaled


def unscaled_frequencies(width: int, base: float) -> NDArray[np.float64]:
    return base ** (-np.arange(0, width, 2) / width)


def rotated(x: Array, angles: Array, interleaved: bool, gain: float = 1.0) -> Array:
    """Turn each pair of the last dim's features by its angle."""
    dim, half = -1 if interleaved else -2, x.shape[-1] // 2
    # Stacked last, or else XLA's CPU backend would compute a table again for each head and row.
    cos, sin = (
        jnp.stack([(gain * f(y)).astype(x.dtype) for y in (-angles, angles)], dim)
        for f in (jnp.cos, jnp.sin)
    )
    pairs = x.reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half)))
    return ops.add(ops.mul(pairs, cos), ops.mul(jnp.flip(pairs, dim), sin)).reshape(x.shape)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


class RopeConfig(Config):
    """Builds a `Rope`.

    Attributes:
        d_head: The size of one attention head. Without `d_rotary`, it must be even.
        theta: The base of the wavelengths, often called `rope_theta`.
        interleaved: Whether neighbouring features make a pair, and not those of the two halves.
        scaling: For a longer context.
        d_rotary: For partial RoPE: how many of a head's first features are rotated.
    """

    d_head: PositiveInt
    theta: Annotated[float, Field(gt=1)] = 10000.0
    interleaved: bool = False
    scaling: RopeScaling | None = None
    d_rotary: Annotated[int, Field(gt=0, multiple_of=2)] | None = None

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        width = self.d_rotary or self.d_head
        if width % 2:
            raise ValueError(f"d_head is {self.d_head}, but it should be a multiple of 2.")
        if width > self.d_head:
            raise ValueError(f"d_rotary is {width}, but a head has only {self.d_head}.")
        if self.scaling is not None:
            self.scaling._check_factors(width)
        return self

    def init(self) -> Rope:
        """Return the layer, which has no weights."""
        return Rope(**dict(self))
