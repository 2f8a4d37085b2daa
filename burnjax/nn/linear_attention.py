"""Linear attention: Gated DeltaNet."""

import math
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat, PositiveInt, model_validator

from burnjax import ops
from burnjax._utils.checks import integer
from burnjax.core import Config, Module, Param
from burnjax.core.param import dtype_of, shape_of, uncast
from burnjax.core.scope import split_key
from burnjax.nn import position_ids
from burnjax.nn.attention import with_finite_padding
from burnjax.nn.checks import check_divides, sequences
from burnjax.nn.initializers import DEFAULT_INITIALIZER, Fans, Initializer
from burnjax.nn.kv_cache import check_cached_rows
from burnjax.nn.linear import Linear, LinearConfig
from burnjax.nn.normalization import RmsNormConfig
from burnjax.ops._internal import short_conv, upcast_op


class DeltaNetCache(NamedTuple):
    """What a `GatedDeltaNet` keeps of past steps. Its size does not depend on their number.

    Attributes:
        state: `[batch, n_heads, d_key, d_value]`, in at least float32.
        conv_inputs: `[batch, kernel_size - 1, channels]`: the convolution's last inputs.
        position: `[batch]`: how many steps each row has read.
    """

    state: Array
    conv_inputs: Array
    position: Array


class GatedDeltaNet(Module):
    """Gated DeltaNet: causal linear attention over `[batch, steps, d_model]`, as in Qwen3.5.

        q, k, v = split(silu(conv(qkv(x))))
        log_decay = -exp(a_log) * softplus(decay(x) + dt_bias)
        y = ops.gated_delta_rule(q, k, v, log_decay, sigmoid(beta(x)), normalize_qk=True)
        output(norm(y) * silu(gate(x)))

    It takes the place of an `Attention` in a `TransformerBlock`.

    Attributes:
        qkv: The projection to all queries, then all keys, and then all values.
        conv_weight: `[channels, 1, kernel_size]`, of a causal depthwise convolution over those.
        decay: The projection to a number for each value head, as is `beta`.
        a_log: `[n_heads]`, as is `dt_bias`.
        norm: Normalizes each head of the output.
        n_heads_qk: The number of query and key heads.

    >>> layer, x = nn.GatedDeltaNetConfig(8, 2).init(key), jnp.ones((1, 3, 8))
    >>> y, cache = layer.decode(x, layer.init_cache(1))
    >>> bool(jnp.allclose(y, layer(x), atol=1e-6)), cache.state.shape
    (True, (1, 2, 4, 4))
    """

    qkv: Linear
    conv_weight: Param
    decay: Linear
    a_log: Param
    dt_bias: Param
    beta: Linear
    norm: Module
    gate: Linear
    output: Linear
    n_heads_qk: int

    tp_plan: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("qkv", "decay", "beta", "gate"), "colwise"),
        "output": "rowwise",
    }

    def forward(
        self, x: Array, *, mask_pad: Array | None = None, segment_ids: Array | None = None
    ) -> Array:
        """Return the shape of `x`.

        Args:
            x: `[batch, steps, d_model]`.
            mask_pad: `[batch, steps]`, true at padding, which may be anywhere. It is skipped.
            segment_ids: `[batch, steps]`, for packed documents. The state and the convolution
                start again in each run of equal ids.
        """
        x, positions = self._checked(x, mask_pad), None
        order = _real_steps_first(mask_pad)
        if segment_ids is not None:
            positions = position_ids.in_segments(x.shape[:2], segment_ids, mask_pad).at
            positions = _reordered(positions, order)
            segment_ids = (positions == 0).cumsum(1)
        x = _reordered(x, order)
        y, _ = self._mixed(x, self._convolved(self.qkv(x), positions), segment_ids=segment_ids)
        return _restored(y, order)

    def init_cache(self, batch: int, length: int | None = None) -> DeltaNetCache:
        """Return an empty cache for `decode`, for `batch` rows. It has room for any `length`."""
        batch, dtype = integer("init_cache", "batch", batch, 1), dtype_of(self.qkv.weight)
        channels, _, size = shape_of(self.conv_weight)
        return DeltaNetCache(
            jnp.zeros((batch, *self._state_shape), jnp.promote_types(dtype, jnp.float32)),
            jnp.zeros((batch, size - 1, channels), dtype),
            jnp.zeros(batch, jnp.int32),
        )

    def decode(
        self, x: Array, cache: DeltaNetCache, *, mask_pad: Array | None = None
    ) -> tuple[Array, DeltaNetCache]:
        """Run on `[batch, steps, d_model]` new steps, which follow those in the cache.

        Returns:
            The output in the shape of `x`, and the cache after the steps that are no padding.
        """
        x, kept = self._checked(x, mask_pad), cache.conv_inputs.shape[1]
        check_cached_rows(x, cache.position)
        order = _real_steps_first(mask_pad)
        x, count = _reordered(x, order), x.shape[1]
        inputs = ops.cat([cache.conv_inputs, ops.cast(self.qkv(x), cache.conv_inputs.dtype)], 1)
        latest = inputs[:, count:]
        if mask_pad is not None:
            mask_pad = _reordered(jnp.asarray(mask_pad), order)
            counts = (~mask_pad).sum(1, jnp.int32)
            latest = _reordered(inputs, counts[:, None] + jnp.arange(kept, dtype=jnp.int32)[None])
        position = cache.position + (count if mask_pad is None else counts)
        qkv = self._convolved(inputs, None)[:, kept:]
        y, state = self._mixed(x, qkv, state=cache.state, mask_pad=mask_pad)
        return _restored(y, order), DeltaNetCache(state.astype(cache.state.dtype), latest, position)

    @property
    def _state_shape(self) -> tuple[int, int, int]:
        heads, values = self.beta.d_output, self.output.d_input
        return heads, (self.qkv.d_output - values) // (2 * self.n_heads_qk), values // heads

    def _checked(self, x: Array, mask_pad: Array | None) -> Array:
        x = sequences(name := type(self).__name__, "input", x, self.qkv.d_input)
        return with_finite_padding(name, x, mask_pad)

    def _convolved(self, qkv: Array, positions: Array | None) -> Array:
        return short_conv(qkv, self.conv_weight.value[:, 0].T, positions)

    def _mixed(self, x: Array, qkv: Array, **options: Array | None) -> tuple[Array, Array]:
        rows, (heads, d_key, d_value) = x.shape[:2], self._state_shape
        q, k, v = jnp.split(qkv, [self.n_heads_qk * d_key, 2 * self.n_heads_qk * d_key], 2)
        q, k = (each.reshape(*rows, self.n_heads_qk, d_key) for each in (q, k))
        v, gate = (each.reshape(*rows, heads, d_value) for each in (v, self.gate(x)))
        # In float32, since an error in the decay compounds with each step.
        a_log, dt_bias = (upcast_op(uncast(each)) for each in (self.a_log, self.dt_bias))
        log_decay = ops.mul(-ops.exp(a_log), ops.softplus(ops.add(self.decay(x), dt_bias)))
        beta = ops.sigmoid(upcast_op(self.beta(x)))
        y, state = ops.gated_delta_rule(q, k, v, log_decay, beta, normalize_qk=True, **options)
        y = ops.mul(self.norm(y), ops.silu(gate))
        return self.output(ops.flatten(y, 2)), state


def _real_steps_first(mask_pad: Array | None) -> Array | None:
    """With the padding last, no real step sees it, and the convolution meets no gaps."""
    return None if mask_pad is None else jnp.argsort(jnp.asarray(mask_pad, jnp.int32), 1)


def _reordered(x: Array, order: Array | None) -> Array:
    if order is None:
        return x
    return jnp.take_along_axis(x, order if x.ndim == 2 else order[..., None], 1, mode="clip")


def _restored(x: Array, order: Array | None) -> Array:
    return x if order is None else _reordered(x, jnp.argsort(order, 1))


class GatedDeltaNetConfig(Config):
    """Builds a `GatedDeltaNet`. Its weights have the `"col"` layout, which decodes fastest.

    Attributes:
        d_model: The size of the input's and the output's last dim.
        n_heads: The number of value heads, each of which has a state.
        n_heads_qk: The number of query and key heads. It must divide `n_heads`, its default.
        d_key: The size of each query and key head. By default, `d_model / n_heads`.
        d_value: The size of each value head. By default, `d_key`.
        kernel_size: How many steps the convolution sees.
        epsilon: That of the output's norm.
        initializer: How the projections and the convolution are drawn.
    """

    d_model: PositiveInt
    n_heads: PositiveInt
    n_heads_qk: PositiveInt | None = None
    d_key: PositiveInt | None = None
    d_value: PositiveInt | None = None
    kernel_size: PositiveInt = 4
    epsilon: PositiveFloat = 1e-6
    initializer: Initializer = DEFAULT_INITIALIZER

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_key is None:
            check_divides("n_heads", self.n_heads, "d_model", self.d_model)
        check_divides("n_heads_qk", self.n_heads_qk or 1, "n_heads", self.n_heads)
        return self

    @property
    def _head_sizes(self) -> tuple[int, int, int]:
        d_key = self.d_key or self.d_model // self.n_heads
        return self.n_heads_qk or self.n_heads, d_key, self.d_value or d_key

    def init(self, key: Array) -> GatedDeltaNet:
        """Return the layer, with weights drawn from `key`.

        As in Mamba-2, `exp(a_log)` is uniform from 1 to 16, and `softplus(dt_bias)` log-uniform
        from 0.001 to 0.1. So the heads begin with memories of about 1 to 1,000 steps.
        """
        keys, heads, size = iter(split_key(key, 8)), self.n_heads, self.kernel_size
        key_heads, d_key, d_value = self._head_sizes
        channels = 2 * key_heads * d_key + heads * d_value

        def linear(d_input: int, d_output: int) -> Linear:
            config = LinearConfig(d_input, d_output, bias=False, initializer=self.initializer)
            return config.replace(layout="col").init(next(keys))

        def uniform(low: float, high: float) -> Array:
            return jax.random.uniform(next(keys), (heads,), jnp.float32, low, high)

        return GatedDeltaNet(
            linear(self.d_model, channels),
            Param(self.initializer.draw(next(keys), (channels, 1, size), Fans(size, size))),
            linear(self.d_model, heads),
            Param(jnp.log(uniform(1, 16))),
            Param(jnp.log(jnp.expm1(jnp.exp(uniform(math.log(0.001), math.log(0.1)))))),
            linear(self.d_model, heads),
            RmsNormConfig(d_value, epsilon=self.epsilon).init(),
            linear(self.d_model, heads * d_value),
            linear(heads * d_value, self.d_model),
            key_heads,
        )
