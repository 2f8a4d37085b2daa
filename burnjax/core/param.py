"""Param and State, the boxes that tell a module what its arrays are for."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from burnjax.core.dtypes import as_array, describe, is_float, kind_of
from burnjax.core.scope import current_scope, require_scope

_HOST_DATA = (np.ndarray, np.generic, list, tuple, int, float, str)


class Variable(struct.PyTreeNode):
    """An array with an identity: one box in two places of a module is a tie."""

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

    @classmethod
    def wrap(cls, leaf: Any, frozen: bool) -> Self:
        """Box a leaf as it is: tree maps put anything there, from a sharding to None."""
        variable = object.__new__(cls)
        variable.__dict__.update(array=leaf, frozen=frozen)
        return variable

    around = wrap  # Its name in the first release.

    @property
    def value(self) -> Array:
        return self.array


def _show(variable: Variable) -> str:
    frozen = ", frozen" if variable.frozen else ""
    return f"{type(variable).__name__}({describe(variable.array)}{frozen})"


class Param(Variable):
    """A float, int or bool parameter. Read it with `.value`. Only floats are trained."""

    __repr__ = _show

    @property
    def trainable(self) -> bool:
        return not self.frozen and is_float(self.array)


def value_of(param: Param | None) -> Array | None:
    return None if param is None else param.value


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
