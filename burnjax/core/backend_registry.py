"""The registry of backends, and the choice among them."""

import functools
import pkgutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import cast

import jax

from burnjax.core.errors import suggest


class Backend:
    """A set of forward kernels, differentiated by JAX.

    A subclass replaces a kernel by defining a method of its name: `matmul`, `conv`, `window_max`
    or `window_sum`. This class replaces none, which makes it the reference backend.
    """


@dataclass(frozen=True)
class Autodiff(Backend):
    """A backend's kernels, differentiated by the hand-written rules."""

    inner: Backend

    def __post_init__(self) -> None:
        if not isinstance(self.inner, Backend) or isinstance(self.inner, Autodiff):
            raise TypeError(f"Autodiff got {self.inner!r}, but expected an undecorated Backend.")


# Backends are named by import path, so each loads what it needs only once it is chosen.
_FACTORIES = {
    "xla": "burnjax.ops.backends.xla.backend:create_backend",
    "reference": "burnjax.core.backend_registry:Backend",
    "ndarray": "burnjax.ops.backends.ndarray:create_backend",
    "tch": "burnjax.ops.backends.tch:create_backend",
}
DEFAULT_BACKEND = "xla"

# Unlike a ContextVar, this is part of jit's cache key, so no trace outlives its backend.
_choice = jax.make_user_context(DEFAULT_BACKEND)


def backend(choice: str | Backend) -> AbstractContextManager[None]:
    """Run the ops inside a `with` block on a backend, given by name or as an object.

    The names are `"xla"` (the default), `"reference"`, `"ndarray"` and `"tch"`. The choice belongs
    to the calling thread. An op's gradient comes from the backend that ran it.
    """
    if not isinstance(choice, Backend):
        check_backend_name(choice)
    return cast(AbstractContextManager[None], _choice(choice))


def check_backend_name(name: str) -> str:
    if not isinstance(name, str) or name not in _FACTORIES:
        raise ValueError(f"There is no backend {name!r}. {suggest(name, _FACTORIES)}")
    _load(name)  # A library that is missing should be reported now, and not by the first op.
    return name


def current_backend() -> Backend:
    choice = _choice.value
    return choice if isinstance(choice, Backend) else _load(choice)


def kernels_of(chosen: Backend) -> Backend:
    return chosen.inner if isinstance(chosen, Autodiff) else chosen


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, pkgutil.resolve_name(_FACTORIES[name])())
