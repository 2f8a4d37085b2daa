"""The array namespace that formulas are written against, and JAX's version of it.

A formula is a function of `(xp, *arrays)`. `xp` has the functions of the Python array API
standard and the few below, so one definition runs on JAX, NumPy and PyTorch.
"""

import abc
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

XpArray: TypeAlias = Any  # An array of whichever library `xp` is.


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

    def assign(self, x: XpArray, slices: tuple[slice, ...], values: XpArray) -> XpArray:
        return x.at[slices].set(values)

    def stop_gradient(self, x: XpArray) -> XpArray:
        return lax.stop_gradient(x)


JAX_NAMESPACE = JaxNamespace()
