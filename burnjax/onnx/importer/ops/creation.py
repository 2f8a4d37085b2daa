"""Constants, ranges and random numbers. The random ones come from the key of `apply`."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from burnjax import ops
from burnjax.core import next_key
from burnjax.core.dtypes import is_float
from burnjax.onnx.importer.registry import Ints, Static, Tensor, ints, numpy_dtype, op


@op("Constant")
def constant(
    *,
    value: NDArray[Any] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: tuple[float, ...] | None = None,
) -> Tensor:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    if value_float is None and value_floats is None:
        raise ValueError("it has no value.")
    return np.array(value_floats if value_float is None else value_float, np.float32)


@op("ConstantOfShape")
def constant_of_shape(shape: Static, *, value: NDArray[Any] | None = None) -> Tensor:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), ints(shape))


@op("Range")
def arange(start: Static, limit: Static, delta: Static, *, stash_type: Literal[1] = 1) -> Tensor:
    if not is_float(start):
        return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)
    first, end, step = (
        x.astype(jnp.promote_types(x.dtype, "float32")) for x in (start, limit, delta)
    )
    count = max(math.ceil(((end - first) / step).item()), 0)
    return (first + np.arange(count) * step).astype(start.dtype)


@op("EyeLike", is_foldable=False)
def eye_like(x: Any, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return np.eye(rows, columns, k, numpy_dtype(dtype) if dtype else x.dtype)


@op("RandomNormal", is_foldable=False)
def random_normal(
    *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Array:
    return random_normal_like(jnp.zeros(shape), dtype=dtype, mean=mean, scale=scale)


@op("RandomNormalLike", is_foldable=False)
def random_normal_like(
    x: Array, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Array:
    return mean + scale * jax.random.normal(next_key(), x.shape, _dtype_or(dtype, x))


@op("RandomUniform", is_foldable=False)
def random_uniform(
    *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Array:
    return random_uniform_like(jnp.zeros(shape), dtype=dtype, low=low, high=high)


@op("RandomUniformLike", is_foldable=False)
def random_uniform_like(
    x: Array, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Array:
    return jax.random.uniform(next_key(), x.shape, _dtype_or(dtype, x), low, high)


@op("Bernoulli", is_foldable=False)
def bernoulli(prob: Array, *, dtype: int = 0, seed: float = 0.0) -> Array:
    return jax.random.bernoulli(next_key(), prob).astype(_dtype_or(dtype, prob))


@op("Dropout", is_foldable=False)
def dropout(
    x: Array, ratio: Static | None = None, training: Static | None = None, *, seed: int = 0
) -> tuple[Array, Array]:
    prob = 0.5 if ratio is None else float(ratio.item())
    if not training or not prob:
        return x, jnp.ones(x.shape, bool)
    key = next_key()
    return ops.dropout(key, x, prob), ops.dropout(key, jnp.ones_like(x), prob) != 0


def _dtype_or(code: int, x: Array) -> Any:
    return numpy_dtype(code) if code else x.dtype
