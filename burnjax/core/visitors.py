"""Visitors and mappers: what `Module.visit` and `Module.map` take."""

from collections.abc import Callable
from typing import Any

from jax import Array

from burnjax.core.dtypes import kind_of


class ModuleVisitor:
    """Sees each Param and State. Override the methods for the kinds of array that you need."""

    def visit_float(self, id: str, array: Array) -> None:
        """See a float array."""

    def visit_int(self, id: str, array: Array) -> None:
        """See an integer array."""

    def visit_bool(self, id: str, array: Array) -> None:
        """See a bool array."""


class ModuleMapper:
    """Replaces each Param's and State's array. Kinds that you do not override stay as they are."""

    def map_float(self, id: str, array: Array) -> Array:
        """Return what replaces a float array."""
        return array

    def map_int(self, id: str, array: Array) -> Array:
        """Return what replaces an integer array."""
        return array

    def map_bool(self, id: str, array: Array) -> Array:
        """Return what replaces a bool array."""
        return array


def as_function(handler: object, base: type, verb: str) -> Callable[[str, Array], Any]:
    """Turn a visitor or a mapper into one function for all kinds."""
    if isinstance(handler, base):
        return lambda id, array: getattr(handler, f"{verb}_{kind_of(array.dtype)}")(id, array)
    if callable(handler) and not isinstance(handler, type):
        return handler
    raise TypeError(
        f"{verb} got {handler!r}, but expected an instance of {base.__name__} "
        "or a function of (id, array)."
    )
