"""Changes of shape that rules share."""

import math

from jax import Array


def unbroadcast(cotangent: Array, shape: tuple[int, ...]) -> Array:
    """Sum a cotangent over the dims along which an input of this shape was broadcast."""
    added = cotangent.ndim - len(shape)
    stretched = (dim for dim, size in enumerate(shape, added) if size != cotangent.shape[dim])
    return cotangent.sum((*range(added), *stretched)).reshape(shape)


def as_matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
