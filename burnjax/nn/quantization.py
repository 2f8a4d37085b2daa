"""Quantization: weights in 8 or 4 bits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from burnjax import ops
from burnjax._utils.checks import FLOATS, integer, operand
from burnjax.core import Param
from burnjax.core.dtypes import upcast
from burnjax.core.param import uncast
from burnjax.nn import parametrization
from burnjax.nn.config import M
from burnjax.nn.embedding import Embedding
from burnjax.nn.linear import Linear
from burnjax.nn.parametrization import Parametrization, WeightLayout
from burnjax.ops._internal import dequantized, quantized_linear

_BLOCK_FOR_4_BITS = 32
# The level that a block's largest weight may get in 4 bits. Past -8 it is clipped, for finer steps.
_PEAK_LEVELS = (-7.0, -7.5, -8.0, -8.5, -9.0)


class Quantized(Parametrization):
    """A matrix as integers, with a scale for each block of an output's weights."""

    data: Param  # [d_output, blocks, bytes]. The last block is filled up with zeros.
    scale: Param  # [d_output, blocks]
    d_input: int
    layout: WeightLayout

    @property
    def _shape(self) -> tuple[int, ...]:
        shape = (self.data.array.shape[0], self.d_input)
        return shape if self.layout == "col" else shape[::-1]

    def compute(self) -> Array:
        matrix = dequantized(self.data.array, uncast(self.scale))[:, : self.d_input]
        return matrix if self.layout == "col" else matrix.T

    def _linear(self, x: Array, layout: WeightLayout) -> Array:
        x, data = operand("linear", x, FLOATS), self.data.array
        if layout != self.layout or x.shape[-1:] != (self.d_input,):
            return super()._linear(x, layout)
        filled = data.shape[1] * data.shape[2] * (1 if data.dtype == jnp.int8 else 2)
        x = ops.pad(x, [(0, filled - self.d_input)]) if filled > self.d_input else x
        return quantized_linear(x, data, self.scale.value)

    def _rows(self, indices: Array) -> Array:
        if self.layout == "row":
            return super()._rows(indices)
        scale = ops.embedding(uncast(self.scale), indices)  # NaN where one is out of range.
        data = jnp.take(self.data.array, jnp.asarray(indices), 0, mode="clip")
        return dequantized(data, scale)[..., : self.d_input]


def quantize(
    model: M, bits: int = 8, *, block: int | None = None, pattern: str | tuple[str, ...] = "*"
) -> M:
    """Return `model` with Linear and embedding weights in 8 or 4 bits, rounded to the nearest.

    This is symmetric, weight-only quantization: activations stay floats. The quantized weights are
    frozen, and `apply_lora` trains on top of them.

    Args:
        model: It may have LoRA adapters, which stay floats.
        bits: 8 or 4.
        block: How many of an output's weights share a scale: the group size. By default, all of
            them (per channel) for 8 bits, and 32 for 4 bits.
        pattern: One glob over the weights' ids, or several.

    >>> layer = nn.quantize(nn.LinearConfig(64, 4).init(key))
    >>> layer.into_record()["weight.data"].dtype, layer(jnp.ones(64)).shape
    (dtype('int8'), (4,))
    """
    if bits not in (4, 8):
        raise ValueError(f"quantize got bits={bits!r}, but expected 8 or 4.")
    if block is not None and integer("quantize", "block", block, minimum=1) * bits % 8:
        raise ValueError(f"quantize got block={block}, but 4 bits need an even number.")
    block = block or (_BLOCK_FOR_4_BITS if bits == 4 else None)

    def quantized(weight: Any, id: str, layout: WeightLayout) -> Parametrization:
        if isinstance(weight, Parametrization):
            if not hasattr(weight, "base"):
                raise ValueError(
                    f"quantize got {id!r}, which is a {type(weight).__name__} already. Call "
                    "remove_parametrizations first, or leave it out of the pattern."
                )
            return weight.replace(base=quantized(weight.base, id, layout))
        data, scale = _rounded(uncast(weight), bits, block, layout)
        if not isinstance(scale, Tracer) and not jnp.isfinite(scale).all():
            raise ValueError(
                f"quantize got NaN or infinity in {id!r}, but expected finite weights."
            )
        d_input = weight.array.shape[layout == "col"]
        return Quantized(Param(data, frozen=True), Param(scale, frozen=True), d_input, layout)

    found = parametrization.matching_weights("quantize", model, (Linear, Embedding), pattern)
    new = [quantized(x.weight, x.id, "row" if x.output_dim else "col") for x in found]
    return parametrization.with_weights(model, found, new)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _rounded(
    weight: Array, bits: int, block: int | None, layout: WeightLayout
) -> tuple[Array, Array]:
    matrix = upcast(lax.stop_gradient(weight if layout == "col" else weight.T))
    size = block or matrix.shape[1]
    blocks = jnp.pad(matrix, [(0, 0), (0, -matrix.shape[1] % size)]).reshape(len(matrix), -1, size)
    high, low = blocks.max(2, keepdims=True), blocks.min(2, keepdims=True)
    peak = jnp.where(high > -low, high, low) + 0 * blocks.sum(2, keepdims=True)  # Keeps a NaN.
    limit = 2 ** (bits - 1)

    def levels(scale: Array) -> Array:
        # Some versions of XLA turn a division into this, and others do not. That moves the ties,
        # and a run resumes only on the same integers.
        inverse = 1 / upcast(jnp.where(scale == 0, 1, scale))
        return jnp.round(blocks * inverse).clip(-limit, limit - 1)

    if bits == 8:
        scale = (abs(peak) / 127).astype(weight.dtype)
        return levels(scale).astype(jnp.int8), scale[..., 0]
    scales = jnp.stack([peak / level for level in _PEAK_LEVELS]).astype(weight.dtype)
    errors = lax.map(lambda x: jnp.square(levels(x) * x - blocks).sum(2, keepdims=True), scales)
    scale = jnp.take_along_axis(scales, errors.argmin(0)[None], 0)[0]
    first, second = jnp.split(levels(scale).astype(jnp.int8), 2, 2)
    return lax.bitcast_convert_type((first & 15) | (second << 4), jnp.uint8), scale[..., 0]


def dequantize(model: M) -> M:
    """Return `model` with each quantized weight as floats, frozen if the weight has an adapter."""

    def floats(weight: Any, frozen: bool = False) -> Any:
        if isinstance(weight, Quantized):
            return Param(weight.compute(), frozen=frozen)
        return weight.replace(base=floats(weight.base, True)) if hasattr(weight, "base") else weight

    return parametrization.map_parametrizations(model, floats)
