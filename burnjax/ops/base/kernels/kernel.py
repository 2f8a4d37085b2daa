"""A kernel: a step of an op that a backend may replace."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from burnjax.core import Backend

P = ParamSpec("P")
T = TypeVar("T")

KERNELS: dict[str, "Kernel[..., Any]"] = {}


class Kernel(Generic[P, T]):
    """Decorates the plain definition, which serves no particular CPU, layout or device.

    `kernel(backend, ...)` runs the backend's method of that name, or else the plain definition.
    """

    def __init__(self, plain: Callable[Concatenate[Backend, P], T]) -> None:
        self.plain, self.name, self.__doc__ = plain, plain.__name__, plain.__doc__
        self.parts: Sequence[Kernel[..., Any]] = ()
        KERNELS[self.name] = self

    def __call__(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> T:
        own: Callable[P, T] | None = getattr(backend, self.name, None)
        return self.plain(backend, *args, **kwargs) if own is None else own(*args, **kwargs)

    def __repr__(self) -> str:
        return f"kernels.{self.name}"


def shortcut_for(*parts: Kernel[..., Any]) -> Callable[[Kernel[P, T]], Kernel[P, T]]:
    """Mark a kernel that only speeds up others, and so must not bypass a user's own of those."""

    def mark(kernel: Kernel[P, T]) -> Kernel[P, T]:
        kernel.parts = parts
        return kernel

    return mark


def block_size(backend: Backend, preferred: int) -> int:
    """Return how many rows, queries or classes a loop should take at a time."""
    return min(preferred, getattr(backend, "max_block_size", None) or preferred)
