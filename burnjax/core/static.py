"""A wrapper that carries a Python value through JAX, such as a shape among a rule's residuals."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import jax

T = TypeVar("T")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static(Generic[T]):
    value: T
