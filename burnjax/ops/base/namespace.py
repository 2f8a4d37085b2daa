"""The array namespace that formulas are written against, and JAX's version of it.

A formula is a function of `(xp, *arrays)`. `xp` has the functions of the Python array API
standard and the few below, so one definition runs on JAX, NumPy and PyTorch.
"""

import abc
import functools
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

XpArray: TypeAlias = Any  # An array of whichever library `xp` is.
Combine = Literal["mul", "min", "max"]


class Namespace(abc.ABC):
    """A library that follows the array API standard, with what the standard lacks."""

    library: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.library, name)

    @abc.abstractmethod
    def erf(self, x: XpArray) -> XpArray: ...

    @abc.abstractmethod
    def erfc(self, x: XpArray) -> XpArray: ...

    @abc.abstractmethod
    def sigmoid(self, x: XpArray) -> XpArray: ...

    @abc.abstractmethod
    def cumulative_max(self, x: XpArray, axis: int) -> XpArray: ...

    @abc.abstractmethod
    def scatter_add(self, x: XpArray, axis: int, indices: XpArray, values: XpArray) -> XpArray:
        """Undo `take`, or `take_along_axis` if `indices` has several dims. Repeats add up."""

    @abc.abstractmethod
    def scatter_reduce(
        self, x: XpArray, axis: int, indices: XpArray, values: XpArray, combine: Combine
    ) -> XpArray:
        """As `scatter_add`, but each cell becomes the product, minimum or maximum."""

    @abc.abstractmethod
    def assign(self, x: XpArray, slices: tuple[slice, ...], values: XpArray) -> XpArray:
        """Return a copy of `x` with `values` at `slices`, whose steps are positive."""

    def stop_gradient(self, x: XpArray) -> XpArray:
        return x


def full_index(library: Any, axis: int, indices: XpArray) -> tuple[Any, ...]:
    """Return what indexes the cells that `scatter_add` touches, in NumPy or JAX."""
    if indices.ndim == 1:
        return (*[slice(None)] * axis, indices)
    grid = library.indices(indices.shape, sparse=True)
    return (*grid[:axis], indices, *grid[axis + 1 :])


def take_at(xp: Namespace, x: XpArray, axis: int, indices: XpArray) -> XpArray:
    """Read the cells that `scatter_add` touches."""
    take = xp.take if indices.ndim == 1 else xp.take_along_axis
    return take(x, indices, axis=axis)


def other_factors(
    xp: Namespace, x: XpArray, axis: int, indices: XpArray, values: XpArray
) -> XpArray:
    """For each value that is multiplied into `x`, the product of its cell's other factors."""
    is_zero = xp.astype(values == 0, x.dtype)
    factors = values + is_zero  # A zero is counted, since it cannot be divided out.
    zeros = take_at(xp, xp.scatter_add(xp.zeros_like(x), axis, indices, is_zero), axis, indices)
    product = take_at(xp, xp.scatter_reduce(x, axis, indices, factors, "mul"), axis, indices)
    return xp.where(zeros > is_zero, 0, product / factors)


class JaxNamespace(Namespace):
    library = jnp

    def erf(self, x: XpArray) -> XpArray:
        return lax.erf(x)

    def erfc(self, x: XpArray) -> XpArray:
        return lax.erfc(x)

    def sigmoid(self, x: XpArray) -> XpArray:
        return jax.nn.sigmoid(x)

    def cumulative_max(self, x: XpArray, axis: int) -> XpArray:
        return lax.cummax(x, axis)

    def scatter_add(self, x: XpArray, axis: int, indices: XpArray, values: XpArray) -> XpArray:
        return x.at[full_index(jnp, axis, indices)].add(values)

    def scatter_reduce(
        self, x: XpArray, axis: int, indices: XpArray, values: XpArray, combine: Combine
    ) -> XpArray:
        if combine == "mul":
            return _scatter_mul(x, axis, indices, values)
        return getattr(x.at[full_index(jnp, axis, indices)], combine)(values)

    def assign(self, x: XpArray, slices: tuple[slice, ...], values: XpArray) -> XpArray:
        return x.at[slices].set(values)

    def stop_gradient(self, x: XpArray) -> XpArray:
        return lax.stop_gradient(x)


JAX_NAMESPACE = JaxNamespace()


# JAX's own has no derivative where indices may repeat.
@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scatter_mul(x: XpArray, axis: int, indices: XpArray, values: XpArray) -> XpArray:
    return x.at[full_index(jnp, axis, indices)].multiply(values)


@_scatter_mul.defjvp
def _scatter_mul_jvp(axis: int, primals: Any, tangents: Any) -> tuple[XpArray, XpArray]:
    (x, indices, values), (dx, _, dvalues) = primals, tangents
    dy = dx * _scatter_mul(jnp.ones_like(x), axis, indices, values)
    terms = dvalues * other_factors(JAX_NAMESPACE, x, axis, indices, values)
    y = _scatter_mul(x, axis, indices, values)
    return y, JAX_NAMESPACE.scatter_add(dy, axis, indices, terms)
