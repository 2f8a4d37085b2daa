"""The hook through which an exporter sees a convolution or a norm as one op."""

import abc
from collections.abc import Callable
from typing import Any, TypeVar

from burnjax.core.backend_registry import Backend, current_backend
from burnjax.ops.base.mesh_axes import on_auto_axes

T = TypeVar("T")


class Recorder(Backend, abc.ABC):
    """The reference backend, which is also told of each op and its static options."""

    @abc.abstractmethod
    def record(self, name: str, run: Callable[..., T], arrays: Any, options: dict[str, Any]) -> T:
        """Return `run(*arrays)`."""


def one_op(name: str, function: Callable[..., T], *arrays: Any, **options: Any) -> T:
    """Call a function that is made of other ops, but that an exporter should see whole."""
    if isinstance(backend := current_backend(), Recorder):
        return backend.record(name, lambda *xs: function(*xs, **options), arrays, options)
    return on_auto_axes(function)(*arrays, **options)
