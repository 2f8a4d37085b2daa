"""Quantization: weights in 8 or 4 bits."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from burnjax import ops
from burnjax._utils.checks import FLOATS, integer, operand
from burnjax.core import Module, Param, named_modules
from burnjax.core.dtypes import as_array, is_float, upcast
from burnjax.core.param import shape_of, uncast
from burnjax.nn import parametrization
from burnjax.nn.calibration import base_of, calibrated
from burnjax.nn.config import M
from burnjax.nn.embedding import Embedding
from burnjax.nn.gptq import Moments, gptq
from burnjax.nn.linear import Linear
from burnjax.nn.parametrization import Parametrization, WeightLayout, for_each_layer, identity
from burnjax.ops._internal import (
    dequantized,
    grouped_quantized_linear,
    quantized_linear,
    quantized_width,
)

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
        *stack, d_output = self.data.array.shape[:-2]
        shape = (d_output, self.d_input)
        return (*stack, *(shape if self.layout == "col" else shape[::-1]))

    def _takes_as_stored(self, stored: Mapping[str, Any]) -> bool:
        """A record may have 4 bits where `quantize` keeps 8."""
        data, scale, own = stored.get("data"), stored.get("scale"), self.data.array
        if data is None or scale is None or own.dtype != jnp.int8:
            return False
        if getattr(data, "dtype", None) != jnp.uint8 or not is_float(scale):
            return False
        if data.shape[:-2] != own.shape[:-2] or scale.shape != data.shape[:-1]:
            return False
        blocks, block = data.shape[-2], 2 * data.shape[-1]
        return bool(0 <= blocks * block - self.d_input < block)

    def compute(self) -> Array:
        matrix = dequantized(self.data.array, uncast(self.scale))[..., : self.d_input]
        return matrix if self.layout == "col" else matrix.mT

    def _multiplies_as_stored(self, x: Array, layout: WeightLayout) -> bool:
        return layout == self.layout and jnp.shape(x)[-1:] == (self.d_input,)

    def _linear(self, x: Array, layout: WeightLayout) -> Array:
        x = operand("linear", x, FLOATS)
        if not self._multiplies_as_stored(x, layout):
            return super()._linear(x, layout)
        return quantized_linear(self._filled_up(x), self.data.array, self.scale.value)

    def _linear_with_adapter(self, x: Array, down: Array, up: Array) -> Array:
        x, down = self._filled_up(operand("linear", x, FLOATS)), self._filled_up(down, 0)
        return quantized_linear(x, self.data.array, self.scale.value, down, up)

    def _grouped(self, x: Array, sizes: Array, layout: WeightLayout) -> Array:
        return grouped_quantized_linear(
            self._filled_up(x), self.data.array, self.scale.value, sizes
        )

    def _split_along(self, dim: int) -> list[tuple[Any, int]]:
        if (dim == -1) == (self.layout == "row"):
            return [(self.data, -3), (self.scale, -2)]
        has_blocks = self.scale.array.shape[-1] > 1
        return [(self.data, -2), (self.scale, -1)] if has_blocks else [(self.data, -1)]

    def _filled_up(self, x: Array, dim: int = -1) -> Array:
        """Give an input zeros for the rest of the last block."""
        lacking = quantized_width(self.data.array) - self.d_input
        later = [(0, 0)] * (x.ndim - 1 - dim % x.ndim)
        return ops.pad(x, [(0, lacking), *later]) if lacking else x

    def _rows(self, indices: Array) -> Array:
        if self.layout == "row":
            return super()._rows(indices)
        scale = ops.embedding(uncast(self.scale), indices)  # NaN where one is out of range.
        data = jnp.take(self.data.array, jnp.asarray(indices), 0, mode="clip")
        return dequantized(data, scale)[..., : self.d_input]


def quantize(
    model: M,
    bits: int = 8,
    *,
    block: int | None = None,
    pattern: str | tuple[str, ...] | None = None,
    calibration: Any = None,
) -> M:
    """Return `model` with Linear and embedding weights in 8 or 4 bits.

    This is symmetric, weight-only quantization: activations stay floats. The quantized weights are
    frozen, and `apply_lora` trains on top of them.

    Args:
        model: It may have LoRA adapters, which stay floats.
        bits: 8 or 4.
        block: How many of an output's weights share a scale: the group size. By default, all of
            them (per channel) for 8 bits, and 32 for 4 bits.
        pattern: One glob over the ids of the weights to give `bits`, or several. By default all
            are quantized, but the embeddings and the head keep 8 bits, since 4 bits cost the most
            accuracy there. The head is the model's field `head`, or a last Linear that has an
            output for each token.
        calibration: A batch of typical inputs, such as `[32, 512]` tokens without padding, or a
            tuple of the model's arguments. With it, each Linear is rounded by GPTQ, which keeps
            its outputs close to the float model's. Without it, weights go to the nearest level.
            So do embeddings, experts, and layers under `scan` or inside a recurrent cell.

    >>> layer = nn.quantize(nn.LinearConfig(64, 4).init(key))
    >>> layer.into_record()["weight.data"].dtype, layer(jnp.ones(64)).shape
    (dtype('int8'), (4,))
    """
    head_bits, pattern = (8, "*") if pattern is None else (bits, pattern)
    rounded = quantize_weights(model, bits, block, pattern, head_bits)
    return rounded if calibration is None else _calibrated(model, rounded, bits, calibration)


def quantize_weights(
    model: M,
    bits: int,
    block: int | None,
    pattern: str | tuple[str, ...],
    head_bits: int,
    divides: bool = False,
) -> M:
    """`head_bits` are those of the head and the embeddings. `divides` is for stored runs."""
    if bits not in (4, 8):
        raise ValueError(f"quantize got bits={bits!r}, but expected 8 or 4.")
    if block is not None and integer("quantize", "block", block, minimum=1) * bits % 8:
        raise ValueError(f"quantize got block={block}, but 4 bits need an even number.")

    def quantized(weight: Any, id: str, layout: WeightLayout, bits: int) -> Parametrization:
        if isinstance(weight, Parametrization):
            if not hasattr(weight, "base"):
                raise ValueError(
                    f"quantize got {id!r}, which is a {type(weight).__name__} already. Call "
                    "remove_parametrizations first, or leave it out of the pattern."
                )
            return weight.replace(base=quantized(weight.base, id, layout, bits))
        size = block or (_BLOCK_FOR_4_BITS if bits == 4 else None)
        rounded = functools.partial(_rounded, bits=bits, block=size, layout=layout, divides=divides)
        data, scale = for_each_layer(rounded, weight.array.shape[:-2])(uncast(weight))
        if not isinstance(scale, Tracer) and not jnp.isfinite(scale).all():
            raise ValueError(
                f"quantize got NaN or infinity in {id!r}, but expected finite weights."
            )
        d_input = weight.array.shape[-1 if layout == "col" else -2]
        return Quantized(Param(data, frozen=True), Param(scale, frozen=True), d_input, layout)

    found = parametrization.matching_weights("quantize", model, (Linear, Embedding), pattern)
    ends, new = _head_and_embeddings(model), []
    for each in found:
        own_bits = head_bits if identity(each.weight) in ends else bits
        new.append(quantized(each.weight, each.id, "row" if each.output_dim else "col", own_bits))
    return parametrization.with_weights(model, found, new)


def _calibrated(model: M, rounded: M, bits: int, calibration: Any) -> M:
    before, after = (
        parametrization.matching_weights("quantize", x, (Linear, Embedding), "*")
        for x in (model, rounded)
    )
    # A head that is tied to an embedding must serve the lookup too.
    tables = {identity(x.weight) for x in named_modules(model).values() if isinstance(x, Embedding)}
    pairs = [
        (old, new)
        for old, new in zip(before, after, strict=True)
        if isinstance(base_of(old.weight), Param) and identity(old.weight) not in tables
        if isinstance(base := base_of(new.weight), Quantized)
        if base.data.array.dtype == (jnp.int8 if bits == 8 else jnp.uint8)
    ]

    def by_gptq(weight: Param, like: Quantized, moments: Moments) -> Quantized:
        matrix = uncast(weight) if like.layout == "col" else uncast(weight).T
        levels, scale = gptq(matrix, moments, bits, like.data.array.shape[-1] * 8 // bits)
        data = _packed(levels, bits)
        return like.replace(data=Param(data, frozen=True), scale=Param(scale, frozen=True))

    is_batch = not isinstance(calibration, tuple)
    inputs = (as_array(calibration, "calibration"),) if is_batch else calibration
    return calibrated(model, rounded, pairs, inputs, by_gptq)


def _head_and_embeddings(model: Module) -> set[int]:
    """Return the identities of their weights. A layer on its own is neither."""
    parts = {path: part for path, part in named_modules(model).items() if path}
    embeddings = [part for part in parts.values() if isinstance(part, Embedding)]
    linears = {path: part for path, part in parts.items() if isinstance(part, Linear)}
    heads = [part for path, part in linears.items() if path.partition(".")[0] == "head"]
    vocabularies = {shape_of(part.weight)[-2] for part in embeddings}
    heads += [last for last in list(linears.values())[-1:] if last.d_output in vocabularies]
    return {identity(vars(part)["weight"]) for part in (*embeddings, *heads)}


def has_mixed_bits(model: Module) -> bool:
    parts = named_modules(model).values()
    return len({part.data.array.dtype for part in parts if isinstance(part, Quantized)}) > 1


def advice_on_base(model: Module) -> str:
    """Return a sentence for the error that the frozen weights are others, if it may apply."""
    advice = " If its head and embeddings had 4 bits too, pass pattern='*' to quantize."
    return advice if has_mixed_bits(model) else ""


@functools.partial(jax.jit, static_argnames=("bits", "block", "layout", "divides"))
def _rounded(
    weight: Array, bits: int, block: int | None, layout: WeightLayout, divides: bool
) -> tuple[Array, Array]:
    matrix = upcast(lax.stop_gradient(weight if layout == "col" else weight.T))
    size = block or matrix.shape[1]
    blocks = jnp.pad(matrix, [(0, 0), (0, -matrix.shape[1] % size)]).reshape(len(matrix), -1, size)
    high, low = blocks.max(2, keepdims=True), blocks.min(2, keepdims=True)
    peak = jnp.where(high > -low, high, low) + 0 * blocks.sum(2, keepdims=True)  # Keeps a NaN.
    limit = 2 ** (bits - 1)

    def levels(scale: Array) -> Array:
        # Before jax 0.12, XLA turns a division into a product with the inverse. That moves the
        # ties, and a run resumes only on the same integers. So neither is left to XLA.
        divisor = upcast(jnp.where(scale == 0, 1, scale))
        if divides:
            ratios = blocks / lax.optimization_barrier(jnp.broadcast_to(divisor, blocks.shape))
        else:
            ratios = blocks * (1 / divisor)
        return jnp.round(ratios).clip(-limit, limit - 1)

    if bits == 8:
        scale = (abs(peak) / 127).astype(weight.dtype)
        return levels(scale).astype(jnp.int8), scale[..., 0]
    scales = jnp.stack([peak / level for level in _PEAK_LEVELS]).astype(weight.dtype)
    errors = lax.map(lambda x: jnp.square(levels(x) * x - blocks).sum(2, keepdims=True), scales)
    scale = jnp.take_along_axis(scales, errors.argmin(0)[None], 0)[0]
    return _packed(levels(scale), bits), scale[..., 0]


def _packed(levels: Array, bits: int) -> Array:
    if bits == 8:
        return levels.astype(jnp.int8)
    first, second = jnp.split(levels.astype(jnp.int8), 2, 2)
    return lax.bitcast_convert_type((first & 15) | (second << 4), jnp.uint8)


def dequantize(model: M) -> M:
    """Return `model` with each quantized weight as floats, frozen if the weight has an adapter."""

    def floats(weight: Any, frozen: bool = False) -> Any:
        if isinstance(weight, Quantized):
            return Param(weight.compute(), frozen=frozen)
        return weight.replace(base=floats(weight.base, True)) if hasattr(weight, "base") else weight

    return parametrization.map_parametrizations(model, floats)
