"""Sentence embeddings: a text model's hidden states, pooled as sentence-transformers does it."""

from typing import Literal

import jax.numpy as jnp
from jax import Array
from pydantic import Field, PositiveInt

from burnjax import nn, ops
from burnjax.core import Config, Module
from burnjax.core.dtypes import upcast
from burnjax.models.heads import ACTIVATIONS, normal_linear
from burnjax.models.layers import keys_from

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_ACTIVATIONS = {**ACTIVATIONS, "tanh": nn.TanhConfig(), "sigmoid": nn.SigmoidConfig()}


def pooled(x: Array, mask_pad: Array | None, mode: PoolingMode) -> Array:
    """Reduce `[batch, steps, width]` over its real steps. A row without any gives zeros."""
    is_real = jnp.ones(x.shape[:2], bool) if mask_pad is None else jnp.logical_not(mask_pad)
    so_far = is_real.cumsum(1)
    count, wide = so_far[:, -1:], upcast(x)
    if mode == "max":
        largest = jnp.where(is_real[..., None], x, -jnp.inf).max(1)
        return jnp.where(count > 0, largest, 0)
    weights = {
        "cls": so_far == 1,
        "lasttoken": so_far == count,
        "weightedmean": so_far,
    }.get(mode, is_real)
    weights = jnp.where(is_real, weights, 0).astype(wide.dtype)
    total = weights.sum(1, keepdims=True).clip(1)
    sums = (jnp.where(is_real[..., None], wide, 0) * weights[..., None]).sum(1)
    return (sums / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)).astype(x.dtype)


class Dense(Module):
    linear: nn.Linear
    activation: Module | None

    def forward(self, x: Array) -> Array:
        x = self.linear(x)
        return x if self.activation is None else self.activation(x)


class Pooling(Module):
    """Maps `[batch, steps, d_model]` hidden states to `[batch, width]` embeddings."""

    dense: list[Dense]
    config: "PoolingConfig"

    def forward(self, x: Array, mask_pad: Array | None) -> Array:
        x = ops.cat([pooled(x, mask_pad, mode) for mode in self.config.modes], 1)
        for layer in self.dense:
            x = layer(x)
        x = ops.vector_normalize(x, 2, 1) if self.config.normalize else x
        return x[:, : self.config.truncate_dim]


class DenseConfig(Config):
    """A dense layer after the pooling.

    Attributes:
        d_output: The size of its output.
        bias: Whether it has a bias.
        activation: What follows it.
    """

    d_output: PositiveInt
    bias: bool = True
    activation: Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"] = "tanh"


class PoolingConfig(Config):
    """How `embed` makes one vector of a text's hidden states.

    Attributes:
        modes: Their results are concatenated. The names are sentence-transformers'.
        dense: The layers that follow.
        normalize: Whether the result is then scaled to a length of 1.
        truncate_dim: Keeps only so many of its features, last of all.

    >>> sizes = {"d_model": 4, "d_ff": 8, "n_heads": 2, "n_layers": 1}
    >>> pooling = models.PoolingConfig(modes=["cls", "mean"])
    >>> models.BertConfig(8, pooling=pooling, **sizes).init(key).valid().embed([[1, 2]]).shape
    (1, 8)
    """

    modes: tuple[PoolingMode, ...] = Field(default=("mean",), min_length=1)
    dense: tuple[DenseConfig, ...] = ()
    normalize: bool = True
    truncate_dim: PositiveInt | None = None

    def init(self, key: Array, d_model: int) -> Pooling:
        """Return the layer, with weights drawn from `key`."""
        keys, width, layers = keys_from(key), d_model * len(self.modes), []
        for each in self.dense:
            linear = normal_linear(next(keys), width, each.d_output, each.bias)
            activation = _ACTIVATIONS.get(each.activation)
            layers.append(Dense(linear, activation and activation.init()))
            width = each.d_output
        return Pooling(layers, self)
