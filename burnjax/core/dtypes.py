"""Kinds of dtype, and conversions that never change a value in silence."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

Kind = Literal["float", "int", "bool"]

ENABLE_X64 = "set JAX_ENABLE_X64=1 or call jax.config.update('jax_enable_x64', True) at start-up"


def kind_of(dtype: DTypeLike) -> Kind:
    if jnp.issubdtype(dtype, jnp.floating):
        return "float"
    if jnp.issubdtype(dtype, jnp.integer):
        return "int"
    if jnp.issubdtype(dtype, jnp.bool_):
        return "bool"
    raise TypeError(f"Got dtype {dtype}, but expected a float, an integer or bool.")


def is_float(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)


def resolve_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the dtype that was asked for, where JAX would swap in a narrower one."""
    resolved: np.dtype[Any] = jnp.dtype(dtype)
    kind_of(resolved)
    if jax.dtypes.canonicalize_dtype(resolved) != resolved:
        raise ValueError(
            f"Got dtype {resolved}, but JAX has 64-bit types turned off. "
            f"Ask for a 32-bit dtype, or {ENABLE_X64}."
        )
    return resolved


def largest_float(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).max)  # type: ignore[no-untyped-call]


def upcast(x: jax.Array) -> jax.Array:
    """Raise 16-bit floats to float32, in which sums and exponentials are safe."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def convert(values: NDArray[Any], dtype: DTypeLike, what: str, advice: str) -> NDArray[Any]:
    """Cast host values, which may round floats but must neither wrap nor overflow."""
    dtype = np.dtype(dtype)
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        converted = values.astype(dtype)
    lost = np.isinf(converted) & ~np.isinf(values) if is_float(converted) else converted != values
    if lost.any():
        raise ValueError(f"{what} holds {values[lost][0]}, which does not fit {dtype}. {advice}")
    return converted


def narrow(data: Any, what: str) -> NDArray[Any]:
    """Return host data in the dtype that JAX will give it, if its values fit."""
    values = np.asarray(data)
    if values.dtype.kind in "OSUmM":
        raise TypeError(f"{what} is {data!r:.60}, but expected an array of numbers.")
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    return convert(values, dtype, what, f"To keep 64 bits, {ENABLE_X64}.")


def as_array(data: Any, what: str) -> jax.Array:
    """Like `jnp.asarray`, which would turn the int64 `2**40 + 5` into 5."""
    if isinstance(data, jax.Array):
        return data
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(data)):
        return jnp.asarray(data)
    return jnp.asarray(narrow(data, what))


def as_plain(array: jax.Array) -> jax.Array:
    """Return the words of a typed random key, and any other array as it is."""
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def describe(array: Any) -> str:
    """Return, for example, `float32[8, 3]`."""
    if hasattr(array, "dtype") and hasattr(array, "shape"):
        return f"{array.dtype}{list(array.shape)}"
    return repr(array)
