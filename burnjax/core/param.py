"""Param and State: they tell a module what its arrays are for."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import DTypeLike

from burnjax.core.dtypes import as_array, describe, is_float, kind_of
from burnjax.core.scope import current_scope, require_scope

Metadata = tuple[tuple[str, Any], ...]

_HOST_DATA = (np.ndarray, np.generic, list, tuple, int, float, str)


class Variable(struct.PyTreeNode):
    """An array with an identity: one Variable in two places of a module is a tie."""

    array: Array
    frozen: bool = struct.field(pytree_node=False, default=False, kw_only=True)

    def __post_init__(self) -> None:
        name = type(self).__name__
        if isinstance(self.array, Variable):
            raise TypeError(f"{name} got {self.array!r}, but expected an array. Pass its .value.")
        if isinstance(self.array, _HOST_DATA):
            object.__setattr__(self, "array", as_array(self.array, f"The value of a {name}"))
        if isinstance(self.array, Array):
            kind_of(self.array.dtype)

    @property
    def value(self) -> Array:
        """The array, as the forward pass should read it."""
        return self.array


def wrap(cls: type[Variable], leaf: Any, metadata: Metadata) -> Any:
    """Make a Variable without checks: tree maps put anything there, from a sharding to None."""
    variable = object.__new__(cls)
    variable.__dict__.update(metadata, array=leaf)
    return variable


def rewrap(variable: Variable, leaf: Any, **changes: Any) -> Any:
    """Return a Variable like this one, around another leaf."""
    return wrap(type(variable), leaf, (*metadata_of(variable), *changes.items()))


def metadata_of(variable: Variable) -> Metadata:
    cls: Any = type(variable)
    return tuple([(name, getattr(variable, name)) for name in _static_fields(cls)])


@functools.cache
def _static_fields(cls: Any) -> list[str]:
    return [x.name for x in dataclasses.fields(cls) if not x.metadata.get("pytree_node", True)]


def _show(variable: Variable) -> str:
    frozen = ", frozen" if variable.frozen else ""
    return f"{type(variable).__name__}({describe(variable.array)}{frozen})"


class Param(Variable):
    """A float, int or bool parameter. Read it with `.value`. Only floats are trained.

    Attributes:
        array: The weights as they are stored, trained and saved.
        frozen: Whether training leaves them alone.
        compute_dtype: The dtype in which `.value` gives float weights, for mixed precision.
    """

    compute_dtype: DTypeLike | None = struct.field(pytree_node=False, default=None, kw_only=True)

    __repr__ = _show

    @property
    def value(self) -> Array:
        """The weights, in the compute dtype if there is one."""
        return autocast(self.array, self)

    @property
    def trainable(self) -> bool:
        """Whether this is among a module's `params()`."""
        return not self.frozen and is_float(self.array)


class Computed(abc.ABC):
    """What may stand in a Param's place. It is `nn.Parametrization`, as the core sees it."""

    __slots__ = ()

    _stored_fields: ClassVar[tuple[str, ...]] = ()  # The static numbers that a record keeps.

    @abc.abstractmethod
    def compute(self) -> Array: ...

    @property
    @abc.abstractmethod
    def compute_dtype(self) -> DTypeLike | None: ...

    @property
    def _shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = jax.eval_shape(self.compute).shape
        return shape

    def _takes_as_stored(self, stored: Mapping[str, Any]) -> bool:
        """Whether to take a record's arrays, by field, in place of ones of other shapes."""
        return False


def shape_of(weight: Param | Computed) -> tuple[int, ...]:
    """Return `weight.value.shape`, without computing a value."""
    return weight._shape if isinstance(weight, Computed) else weight.array.shape


def dtype_of(weight: Any) -> DTypeLike:
    """Return `weight.value.dtype`, likewise."""
    if not isinstance(weight, Computed):
        return weight.compute_dtype or weight.array.dtype  # type: ignore[no-any-return]
    floats = (x.dtype for x in jax.tree.leaves(weight) if is_float(x))
    return weight.compute_dtype or next(floats)


def autocast(x: Array, weight: Param | Computed) -> Array:
    """Give a layer's input the compute dtype of the weight that it is multiplied by."""
    return x if weight.compute_dtype is None or not is_float(x) else x.astype(weight.compute_dtype)


def value_of(param: Param | None) -> Array | None:
    return None if param is None else param.value


def uncast(param: Param | Computed) -> Array:
    """Return the weights in their own dtype, for a layer that mixed precision leaves alone."""
    if isinstance(param, Computed):
        return param.compute()
    return param.replace(compute_dtype=None).value


class State(Variable):
    """An array that the forward pass updates, such as a running mean."""

    __repr__ = _show

    @property
    def value(self) -> Array:
        """The latest value, counting updates made earlier in this `apply`."""
        scope = current_scope()
        return self.array if scope is None else scope.updates.get(id(self), self.array)

    def update(self, new: Array) -> None:
        """Set the value in the module that `apply` returns. A frozen State keeps its own."""
        if self.frozen:
            return
        scope = require_scope("update its State")
        if id(self) not in scope.state_ids:
            raise RuntimeError(
                f"{self!r} is not part of the module given to apply, so its update would be lost. "
                "Make its owner a field of that module, and cast, move or copy before apply."
            )
        new, old = jnp.asarray(new), self.array
        if new.shape != old.shape or (is_float(new) and not is_float(old)):
            raise ValueError(
                f"State {scope.state_ids[id(self)]!r} got the update {describe(new)}, but "
                f"expected {describe(old)}. A State keeps its shape and dtype."
            )
        scope.updates[id(self)] = lax.stop_gradient(new).astype(old.dtype)
