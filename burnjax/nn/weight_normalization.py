"""Weight normalization and spectral normalization."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from burnjax import ops
from burnjax.core import Module, Param, State, named_modules
from burnjax.core.dtypes import upcast
from burnjax.core.param import uncast
from burnjax.core.scope import split_key
from burnjax.nn import parametrization
from burnjax.nn.config import M
from burnjax.nn.conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    DeformConv2d,
)
from burnjax.nn.embedding import Embedding
from burnjax.nn.linear import Linear
from burnjax.nn.parametrization import LayerWeight, Parametrization, for_each_layer

_TRANSPOSED = (ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
_LAYERS = (Linear, Embedding, Conv1d, Conv2d, Conv3d, DeformConv2d, *_TRANSPOSED)
_FIRST_ITERATIONS = 15


class WeightNorm(Parametrization):
    """`g * v / |v|`, with a norm for each slice along `dim`."""

    g: Param
    v: Param
    dim: int

    def compute(self) -> Array:
        g, v = uncast(self.g), uncast(self.v)
        # By the shape of `g`, which also has the leading dims of a stack.
        norms = _norms(v, [axis for axis, size in enumerate(g.shape) if size != 1])
        return ops.mul(v, ops.div(g, jnp.where(norms == 0, 1, norms)))


def _norms(weight: Array, dims: list[int]) -> Array:
    others = [axis for axis in range(weight.ndim) if axis not in dims]
    squares = jnp.square(upcast(weight)).sum(others, keepdims=True)
    # A slice of zeros, such as a padding embedding, stays so and has a finite gradient.
    return (jnp.sqrt(jnp.where(squares == 0, 1, squares)) * (squares != 0)).astype(weight.dtype)


def weight_norm(model: M, pattern: str | tuple[str, ...] = "*") -> M:
    """Train the length `g` and the direction `v` of each output's weights apart.

    It takes the Linear, embedding and convolution weights whose id matches a glob, and leaves the
    output unchanged. As in PyTorch, a transposed convolution has a length for each input channel.

    >>> list(nn.weight_norm(nn.LinearConfig(3, 2).init(key)).params())
    ['weight.g', 'weight.v', 'bias']
    """
    found, new = _plain_weights("weight_norm", model, pattern), []
    for each in found:
        dims = [*range(len(each.stack)), len(each.stack) + each.output_dim]
        g = each.weight.replace(array=_norms(each.weight.array, dims))
        new.append(WeightNorm(g, each.weight, each.output_dim))
    return parametrization.with_weights(model, found, new)


class SpectralNorm(Parametrization):
    """`original` over its largest singular value, whose singular vectors are about `u` and `v`."""

    original: Param
    u: State
    v: State
    dim: int

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.original.array.shape

    def compute(self) -> Array:
        is_training = self.training and not self.u.frozen

        def normalized(weight: Array, u: Array, v: Array) -> tuple[Array, Array, Array]:
            matrix = _as_matrix(weight, self.dim)
            if is_training:
                u, v = _power_iteration(lax.stop_gradient(matrix), v)
            return ops.div(weight, (u @ matrix @ v).astype(weight.dtype)), u, v

        # From the stored vectors and not the latest, so each reader in a step sees one weight.
        u, v = self.u.array, self.v.array
        weight, u, v = for_each_layer(normalized, u.shape[:-1])(uncast(self.original), u, v)
        if is_training:
            self.u.update(u)
            self.v.update(v)
        return weight


def _as_matrix(weight: Array, dim: int) -> Array:
    return lax.collapse(jnp.moveaxis(upcast(weight), dim, 0), 1)


def _power_iteration(matrix: Array, v: Array) -> tuple[Array, Array]:
    def unit(x: Array) -> Array:
        return x / jnp.maximum(jnp.linalg.norm(x), 1e-12)

    u = unit(matrix @ v)
    return u, unit(u @ matrix)


def spectral_norm(model: M, pattern: str | tuple[str, ...] = "*", *, key: Array) -> M:
    """Divide weights by their largest singular value, as for a GAN's discriminator.

    It takes the Linear, embedding and convolution weights whose id matches a glob. In training,
    each `apply` takes one step of the power iteration, which starts from `key`.

    >>> layer = nn.spectral_norm(nn.Linear(bj.Param([[3.0, 0.0], [0.0, 1.5]])), key=key)
    >>> layer.valid()(jnp.ones(2)).round(3).tolist()
    [1.0, 0.5]
    """
    found, new = _plain_weights("spectral_norm", model, pattern), []
    transposed = {id(x.weight) for x in named_modules(model).values() if isinstance(x, _TRANSPOSED)}
    for each, own_key in zip(found, split_key(key, len(found)), strict=True):
        dim = 1 if id(each.weight) in transposed else each.output_dim
        matrix = for_each_layer(partial(_as_matrix, dim=dim), each.stack)(each.weight.array)
        v: Any = jax.random.normal(own_key, (*each.stack, matrix.shape[-1]), matrix.dtype)
        for _ in range(_FIRST_ITERATIONS):
            u, v = for_each_layer(_power_iteration, each.stack)(matrix, v)
        normed = SpectralNorm(each.weight, State(u), State(v), dim)
        new.append(normed if model.training else normed.valid())
    return parametrization.with_weights(model, found, new)


def _plain_weights(caller: str, model: Module, pattern: str | tuple[str, ...]) -> list[LayerWeight]:
    found = parametrization.matching_weights(caller, model, _LAYERS, pattern)
    for each in found:
        if isinstance(each.weight, Parametrization):
            raise ValueError(
                f"{caller} got {each.id!r}, which is a {type(each.weight).__name__} already. Call "
                "remove_parametrizations first, or leave it out of the pattern."
            )
    return found
